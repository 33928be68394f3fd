//! The bytes at one key. This is a stored format: docs/formats.md describes it.

use bytes::{Buf, BufMut, Bytes};

use super::step::{Generation, Lease, Millis, Stamp, Token};
use crate::version::Version;

/// Format 1. No MessagePack or UTF-8 text begins with this byte.
const FORMAT: u8 = 0xC1;

const EMPTY: u8 = 0;
const LEASE: u8 = 1;
const VALUE: u8 = 2;
const VALUE_AND_LEASE: u8 = LEASE | VALUE;
const FENCE: u8 = 4;
const STAMP: u8 = 5;

const TIME_LEN: usize = 6;
/// The fixed part of a value: its time of writing, and the head of its body.
const VALUE_HEAD_LEN: usize = 32;

/// What one key holds. `B` is its bytes, owned or borrowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record<B = Bytes> {
    /// The value's version and, until `floor_until`, the key's floor.
    pub version: Version,
    /// Every store changes it, so it goes into the serial of the value's generation.
    pub floor_until: Millis,
    pub state: State<B>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State<B = Bytes> {
    /// Both parts are present while a value is being refreshed.
    Entry {
        value: Option<StoredValue<B>>,
        lease: Option<Lease>,
    },
    Fence {
        seal: u64,
        writers: Vec<Writer>,
    },
    Stamp(Stamp),
}

impl<B> Default for State<B> {
    fn default() -> Self {
        Self::Entry {
            value: None,
            lease: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Writer {
    pub id: u64,
    pub deadline: Millis,
}

/// A value section: the time of writing, then the body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoredValue<B = Bytes>(B);

impl StoredValue {
    pub fn new(written: Millis, body: &[u8]) -> Self {
        let mut section = Vec::with_capacity(TIME_LEN + body.len());
        section.put_uint(written, TIME_LEN);
        section.put_slice(body);
        Self(section.into())
    }
}

impl<B: AsRef<[u8]>> StoredValue<B> {
    pub fn written(&self) -> Millis {
        get_time(&mut self.0.as_ref()).unwrap_or_default()
    }

    pub fn body(&self) -> &[u8] {
        &self.0.as_ref()[TIME_LEN..]
    }

    /// Tells this value from others without its payload.
    pub fn head(&self) -> Bytes {
        let section = self.0.as_ref();
        Bytes::copy_from_slice(&section[..VALUE_HEAD_LEN.min(section.len())])
    }
}

impl<B: Buf + AsRef<[u8]>> Record<B> {
    /// Reads a key's bytes as they stand at `now`. Anything that is not a record is an empty one.
    pub fn at(bytes: Option<B>, now: Millis) -> Self {
        let mut record = bytes.and_then(Self::parse).unwrap_or_else(|| Self {
            version: Version::default(),
            floor_until: 0,
            state: State::default(),
        });
        if let State::Fence { writers, .. } = &mut record.state {
            writers.retain(|writer| writer.deadline > now);
            if writers.is_empty() {
                record.state = State::default();
            }
        }
        record
    }

    pub fn floor(&self, now: Millis) -> Option<Version> {
        (self.floor_until > now).then_some(self.version)
    }

    /// Whether it is a value with no serial, as 0.1.0 stores at a key that has no floor.
    pub fn is_from_first_release(&self) -> bool {
        self.floor_until == 0 && matches!(self.state, State::Entry { value: Some(_), .. })
    }

    /// `None` unless the key holds a value or a stamp.
    pub fn generation(&self) -> Option<Generation> {
        match &self.state {
            State::Entry { value, .. } => value.as_ref().map(|value| Generation {
                began: value.written(),
                // Two puts by 0.1.0 in one millisecond differ only in their versions.
                serial: (self.floor_until + (self.version.get() & 0xFFFF_FFFF) * 65537) % (1 << 48),
            }),
            State::Stamp(stamp) => Some(stamp.generation()),
            State::Fence { .. } => None,
        }
    }

    pub fn parse(mut bytes: B) -> Option<Self> {
        if bytes.try_get_u8().ok()? != FORMAT {
            return None;
        }
        let kind = bytes.try_get_u8().ok()?;
        let version = bytes.try_get_u64().ok()?.into();
        let floor_until = get_time(&mut bytes)?;
        let state = match kind {
            EMPTY | LEASE | VALUE | VALUE_AND_LEASE => {
                let mut lease = None;
                if kind & LEASE != 0 {
                    let (token, deadline) = get_timed_token(&mut bytes)?;
                    lease = Some(Lease { token, deadline });
                }
                let has_value = kind & VALUE != 0;
                if has_value && bytes.remaining() < VALUE_HEAD_LEN {
                    return None;
                }
                let value = has_value.then_some(StoredValue(bytes));
                State::Entry { value, lease }
            }
            FENCE => {
                let seal = bytes.try_get_u64().ok()?;
                let mut writers = Vec::new();
                while bytes.has_remaining() {
                    let id = bytes.try_get_u64().ok()?;
                    let deadline = get_time(&mut bytes)?;
                    writers.push(Writer { id, deadline });
                }
                State::Fence { seal, writers }
            }
            STAMP => {
                let (token, until) = get_timed_token(&mut bytes)?;
                State::Stamp(Stamp { token, until })
            }
            _ => return None,
        };
        Some(Self {
            version,
            floor_until,
            state,
        })
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut out = vec![FORMAT, EMPTY];
        out.put_u64(self.version.get());
        out.put_uint(self.floor_until, TIME_LEN);
        match &self.state {
            State::Entry { value, lease } => {
                if let Some(lease) = lease {
                    out[1] |= LEASE;
                    put_timed_token(&mut out, lease.token, lease.deadline);
                }
                if let Some(StoredValue(section)) = value {
                    out[1] |= VALUE;
                    out.reserve_exact(section.remaining());
                    out.put_slice(section.as_ref());
                }
            }
            State::Fence { seal, writers } => {
                out[1] = FENCE;
                out.put_u64(*seal);
                for writer in writers {
                    out.put_u64(writer.id);
                    out.put_uint(writer.deadline, TIME_LEN);
                }
            }
            State::Stamp(stamp) => {
                out[1] = STAMP;
                put_timed_token(&mut out, stamp.token, stamp.until);
            }
        }
        out.into()
    }
}

#[inline]
fn get_time(bytes: &mut impl Buf) -> Option<Millis> {
    let (high, low) = (bytes.try_get_u16().ok()?, bytes.try_get_u32().ok()?);
    Some(u64::from(high) << 32 | u64::from(low))
}

fn get_timed_token(bytes: &mut impl Buf) -> Option<(Token, Millis)> {
    let nonce = bytes.try_get_u64().ok()?;
    let minted = bytes.try_get_u64().ok()?;
    Some((Token { nonce, minted }, get_time(bytes)?))
}

fn put_timed_token(out: &mut Vec<u8>, token: Token, time: Millis) {
    out.put_u64(token.nonce);
    out.put_u64(token.minted);
    out.put_uint(time, TIME_LEN);
}
