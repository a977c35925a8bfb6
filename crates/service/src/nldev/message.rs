//! Netlink's messages and attributes: see netlink(7).

use rustix::io::{Errno, Result};
use softhca_types::plain;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const ALIGNMENT: usize = 4;
/// Fits the buffer of a reader that expects a page.
const DATAGRAM: usize = 3776;

plain! {
    struct Header { len: u32, kind: u16, flags: u16, sequence: u32, port: u32 }
}

#[derive(Default, Clone)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn put(mut self, kind: u16, value: impl IntoBytes + Immutable) -> Attributes {
        self.push(kind, value.as_bytes());
        self
    }

    pub fn text(mut self, kind: u16, text: &str) -> Attributes {
        self.push(kind, &[text.as_bytes(), &[0]].concat());
        self
    }

    /// Adds a table of type `kinds[0]`, whose entries have type `kinds[1]`.
    pub fn table(
        mut self,
        kinds: [u16; 2],
        entries: impl IntoIterator<Item = Attributes>,
    ) -> Attributes {
        let mut table = Attributes::default();
        entries.into_iter().for_each(|entry| table.push(kinds[1], &entry.0));
        self.push(kinds[0], &table.0);
        self
    }

    fn push(&mut self, kind: u16, value: &[u8]) {
        self.0.extend([value.len() as u16 + 4, kind].as_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
    }
}

pub struct Request<'a> {
    pub header: Header,
    attributes: &'a [u8],
}

impl<'a> Request<'a> {
    /// The requests in a datagram, up to the first that is malformed.
    pub fn all_in(mut datagram: &'a [u8]) -> impl Iterator<Item = Request<'a>> {
        let messages = std::iter::from_fn(move || {
            let (header, _) = Header::read_from_prefix(datagram).ok()?;
            let attributes = datagram.get(size_of::<Header>()..header.len as usize)?;
            let next = (header.len as usize).next_multiple_of(ALIGNMENT);
            datagram = datagram.get(next..).unwrap_or_default();
            Some(Request { header, attributes })
        });
        messages.filter(|request| request.has(libc::NLM_F_REQUEST))
    }

    fn has(&self, flags: i32) -> bool {
        i32::from(self.header.flags) & flags != 0
    }

    pub fn is_dump(&self) -> bool {
        self.has(libc::NLM_F_DUMP)
    }

    /// The value of a 32-bit attribute, if there is one.
    pub fn number(&self, wanted: u16) -> Result<Option<u32>> {
        let mut rest = self.attributes;
        while let Ok(([len, kind], _)) = <[u16; 2]>::read_from_prefix(rest) {
            let value = rest.get(4..usize::from(len)).ok_or(Errno::INVAL)?;
            if i32::from(kind) & libc::NLA_TYPE_MASK == i32::from(wanted) {
                return u32::read_from_bytes(value).map(Some).or(Err(Errno::INVAL));
            }
            rest = rest.get(usize::from(len).next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        }
        Ok(None)
    }

    /// The datagrams that take an answer to the socket `port`.
    pub fn reply(&self, port: u32, answer: Result<Vec<Attributes>>) -> Vec<Vec<u8>> {
        let message = |kind: i32, flags: i32, body: &[u8]| {
            let (len, kind, flags) =
                ((size_of::<Header>() + body.len()) as u32, kind as u16, flags as u16);
            [Header { len, kind, flags, port, ..self.header }.as_bytes(), body].concat()
        };
        let status = |code: i32| {
            const CAPPED: i32 = 0x100;
            message(
                libc::NLMSG_ERROR,
                CAPPED,
                &[(-code).as_bytes(), self.header.as_bytes()].concat(),
            )
        };
        let parts = match answer {
            Ok(parts) => parts,
            Err(errno) => return vec![status(errno.raw_os_error())],
        };
        let flags = if self.is_dump() { libc::NLM_F_MULTI } else { 0 };
        let mut datagrams: Vec<Vec<u8>> = Vec::new();
        for part in parts.iter().map(|part| message(self.header.kind.into(), flags, &part.0)) {
            match datagrams.last_mut().filter(|last| last.len() + part.len() <= DATAGRAM) {
                Some(last) => last.extend(part),
                None => datagrams.push(part),
            }
        }
        if self.is_dump() {
            datagrams.push(message(libc::NLMSG_DONE, flags, &[0; 4]));
        } else if self.has(libc::NLM_F_ACK) {
            datagrams.push(status(0));
        }
        datagrams
    }
}
