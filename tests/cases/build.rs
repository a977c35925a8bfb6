//! Writes a test for each mode of each case in `tests/c/*.c`. `support/test.h` has the syntax.

use std::path::Path;
use std::{env, fs};

/// The arguments, if `line` starts with a use of the macro `name`.
fn arguments<'a>(line: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let rest = line.strip_prefix(name)?.strip_prefix('(')?;
    let (list, _) = rest.split_once(')').unwrap_or_else(|| panic!("must be one line: {line}"));
    Some(list.split(',').map(str::trim).collect())
}

fn test(program: &str, case: &str, mode: &str) -> String {
    match mode {
        "each_mode" => {
            ["mapped", "copied", "packets", "udp"].map(|mode| test(program, case, mode)).concat()
        }
        "each_efa_mode" => ["mapped", "copied", "packets", "udp"]
            .map(|mode| test(program, case, &format!("efa_{mode}")))
            .concat(),
        _ => format!("#[test] fn {mode}() {{ crate::$modes::{mode}({program:?}, {case:?}) }}\n"),
    }
}

fn main() {
    println!("cargo::rerun-if-changed=../c");
    let mut paths: Vec<_> = fs::read_dir("../c").unwrap().map(|e| e.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    paths.sort();

    let (mut tests, mut elsewhere) = (String::new(), Vec::new());
    for path in paths {
        let program = path.file_stem().unwrap().to_str().unwrap();
        let source = fs::read_to_string(&path).unwrap();
        let lines = || source.lines().map(str::trim_start);
        let usual = lines().find_map(|line| arguments(line, "MODES")).unwrap_or(vec!["once"]);

        tests += &format!("mod {program} {{\n");
        for words in
            lines().filter_map(|line| arguments(line, "TEST").or(arguments(line, "TEST_EACH_API")))
        {
            let (case, own) = words.split_first().unwrap();
            match if own.is_empty() { &usual[..] } else { own } {
                ["elsewhere"] => elsewhere.push(case.to_string()),
                modes => {
                    let each: String = modes.iter().map(|mode| test(program, case, mode)).collect();
                    tests += &format!("mod {case} {{\n{each}}}\n");
                }
            }
        }
        tests += "}\n";
    }

    let code = format!(
        "/// The cases that get no test here.
        pub const ELSEWHERE: &[&str] = &{elsewhere:?};

        /// Declares the tests. Each calls the function of its mode, in the caller's `$modes`.
        #[macro_export]
        #[allow(clippy::crate_in_macro_def)]
        macro_rules! declare {{ ($modes:ident) => {{ {tests} }} }}"
    );
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("cases.rs"), code).unwrap();
}
