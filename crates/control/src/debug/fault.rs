//! What `--fault` asks for: words such as `drop=0.05`, with commas between them.

use super::choose;
use super::names::{ERRNOS, VERBS, Verb};
use rustix::io::Errno;
use softhca_types::Result;
use softhca_types::STATUSES;
use std::str::FromStr;
use std::time::Duration;

#[derive(Clone, PartialEq, Debug, Default)]
pub struct Faults {
    pub seed: u64,
    // The share of packets that each fault strikes.
    pub drop: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub corrupt: f64,
    pub delay: f64,
    pub delay_time: Duration,
    pub relaxed: bool,
    /// The share of the tries of SRD and RU messages that find no receive.
    pub rnr: f64,
    /// The process's Nth send request, counted from 1, and the `ibv_wc_status` that it ends in.
    pub requests: Vec<(u64, u8)>,
    /// The process's Nth call of a verb, and its errno.
    pub calls: Vec<(Verb, u64, Errno)>,
}

impl Faults {
    pub fn need_packets(&self) -> bool {
        self.drop + self.duplicate + self.reorder + self.corrupt + self.delay > 0.0
    }
}

pub fn share(text: &str) -> Result<f64, String> {
    let found = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    (found.ok().filter(|share| (0.0..=1.0).contains(share)))
        .ok_or_else(|| format!("{text:?} is not a share from 0 to 1, such as 0.05 or 5%"))
}

fn time(text: &str) -> Result<Duration, String> {
    let lower = text.to_ascii_lowercase();
    let in_unit = |(unit, seconds): (&str, f64)| {
        Duration::try_from_secs_f64(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds)
            .ok()
    };
    let found = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0)].into_iter().find_map(in_unit);
    (found.filter(|time| *time <= Duration::from_secs(60)))
        .ok_or_else(|| format!("{text:?} is not a time of up to 60s, such as 500us or 2ms"))
}

fn ordinal(text: &str) -> Result<u64, String> {
    (text.parse().ok().filter(|&number| number > 0))
        .ok_or_else(|| format!("{text:?} is not a number from 1 up"))
}

fn status(text: &str) -> Result<u8, String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("IBV_WC_").unwrap_or(text);
    choose("a completion status", name, STATUSES.iter().copied())
}

fn verb(text: &str) -> Result<Verb, String> {
    let verbs = || VERBS.iter().copied();
    choose("", &format!("ibv_{text}"), verbs()).or_else(|_| choose("a verb", text, verbs()))
}

/// Each word, and how it is written.
const FORMS: [(&str, &str); 10] = [
    ("drop", "drop=SHARE"),
    ("duplicate", "duplicate=SHARE"),
    ("reorder", "reorder=SHARE"),
    ("corrupt", "corrupt=SHARE"),
    ("delay", "delay=TIME, delay=SHARE or delay=SHARE:TIME"),
    ("wr", "wr=N or wr=N:STATUS"),
    ("call", "call=VERB:N or call=VERB:N:ERRNO"),
    ("relaxed", "relaxed"),
    ("rnr", "rnr=SHARE"),
    ("seed", "seed=NUMBER"),
];

impl Faults {
    fn add(&mut self, word: &str) -> Result<(), String> {
        let (name, values) = match word.split_once('=') {
            Some((name, values)) => (name.trim(), values.split(':').map(str::trim).collect()),
            None => (word, Vec::new()),
        };
        let form = choose("a fault", name, FORMS.into_iter())?;
        let errno = |name| choose("an errno", name, ERRNOS.iter().copied());
        match (name.to_ascii_lowercase().as_str(), &values[..]) {
            ("drop", [value]) => self.drop = share(value)?,
            ("duplicate", [value]) => self.duplicate = share(value)?,
            ("reorder", [value]) => self.reorder = share(value)?,
            ("corrupt", [value]) => self.corrupt = share(value)?,
            ("delay", [wait]) if wait.ends_with(['s', 'S']) => {
                (self.delay, self.delay_time) = (1.0, time(wait)?)
            }
            ("delay", [value]) => (self.delay, self.delay_time) = (share(value)?, time("1ms")?),
            ("delay", [value, wait]) => {
                (self.delay, self.delay_time) = (share(value)?, time(wait)?)
            }
            ("wr", [nth]) => self.requests.push((ordinal(nth)?, status("GENERAL_ERR")?)),
            ("wr", [nth, name]) => self.requests.push((ordinal(nth)?, status(name)?)),
            ("call", [call, nth]) => self.calls.push((verb(call)?, ordinal(nth)?, Errno::NOMEM)),
            ("call", [call, nth, name]) => {
                self.calls.push((verb(call)?, ordinal(nth)?, errno(name)?))
            }
            ("relaxed", []) => self.relaxed = true,
            ("rnr", [value]) => self.rnr = share(value)?,
            ("seed", [seed]) => {
                self.seed = seed.parse().map_err(|_| format!("{seed:?} is not a whole number"))?
            }
            _ => return Err(format!("write it as {form}")),
        }
        Ok(())
    }
}

impl FromStr for Faults {
    type Err = String;

    fn from_str(spec: &str) -> Result<Faults, String> {
        let mut faults = Faults::default();
        for word in spec.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let place = if word.contains('=') { format!("in {word:?}, ") } else { String::new() };
            faults.add(word).map_err(|problem| place + &problem)?;
        }
        Ok(faults)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_is_understood() {
        let spec = "drop=0.5, duplicate=25%,reorder=1,corrupt=0,delay=0.5:250us,seed=7,relaxed,\
                    rnr=10%,wr=3:IBV_WC_RETRY_EXC_ERR,wr=4,call=reg_mr:2:eio,call=ibv_alloc_pd:1,";
        let expected = Faults {
            seed: 7,
            drop: 0.5,
            duplicate: 0.25,
            reorder: 1.0,
            corrupt: 0.0,
            delay: 0.5,
            delay_time: Duration::from_micros(250),
            relaxed: true,
            rnr: 0.1,
            requests: vec![(3, 12), (4, 21)],
            calls: vec![(Verb::ibv_reg_mr, 2, Errno::IO), (Verb::ibv_alloc_pd, 1, Errno::NOMEM)],
        };
        assert_eq!(spec.parse(), Ok(expected));
    }

    #[test]
    fn a_wrong_word_is_named_with_what_is_valid() {
        for (spec, bad, valid) in [
            ("seed=1,dorp=0.1", "\"dorp\"", "drop, duplicate"),
            ("drop", "", "drop=SHARE"),
            ("drop=1.5", "\"1.5\"", "from 0 to 1"),
            ("drop=NaN", "\"NaN\"", "from 0 to 1"),
            ("delay=-1ms", "\"-1ms\"", "500us"),
            ("wr=0", "\"0\"", "from 1 up"),
            ("wr=1:SUCCESS", "\"SUCCESS\"", "REM_ACCESS_ERR"),
            ("call=ibv_foo:1", "\"ibv_foo\"", "ibv_reg_mr"),
            ("call=ibv_reg_mr:1:EFOO", "\"EFOO\"", "ENOMEM"),
            ("relaxed=1", "\"relaxed=1\"", "as relaxed"),
        ] {
            let problem = spec.parse::<Faults>().unwrap_err();
            assert!(problem.contains(bad) && problem.contains(valid), "{spec}: {problem}");
        }
    }
}
