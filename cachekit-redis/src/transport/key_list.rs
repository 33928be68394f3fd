//! Keys in one buffer, so that the driver follows no pointer into its callers' memory.

#[derive(Default)]
pub(super) struct KeyList {
    /// Each key after its length.
    bytes: Vec<u8>,
    len: usize,
}

impl KeyList {
    const FIRST_CAPACITY: usize = 1024;

    pub fn push(&mut self, key: &[u8]) {
        if self.len == 0 {
            self.bytes.reserve(Self::FIRST_CAPACITY);
        }
        (self.bytes).extend_from_slice(&(key.len() as u32).to_ne_bytes());
        self.bytes.extend_from_slice(key);
        self.len += 1;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (len, after) = rest.split_first_chunk()?;
            let key;
            (key, rest) = after.split_at_checked(u32::from_ne_bytes(*len) as usize)?;
            Some(key)
        })
    }
}
