mod codec;
mod properties;
mod shapes;

use std::fmt::Debug;

use super::{Unstorable, Value, decode, encode};

const NO_LIMIT: usize = usize::MAX;

/// Declares types that can be cached.
macro_rules! values {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        $item
    )*};
}
use values;

fn try_bytes<V: Value>(value: &V) -> Result<Vec<u8>, Unstorable> {
    let mut out = Vec::new();
    encode(value, NO_LIMIT, &mut out).map(|()| out)
}

#[track_caller]
fn bytes<V: Value>(value: &V) -> Vec<u8> {
    try_bytes(value).unwrap()
}

#[track_caller]
fn assert_comes_back<V: Value + Debug>(value: V) {
    assert_eq!(decode(&bytes(&value)), Some(value));
}
