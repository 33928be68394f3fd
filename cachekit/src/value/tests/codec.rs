use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;

use super::{NO_LIMIT, assert_comes_back, bytes, try_bytes, values};
use crate::value::{MAX_DEPTH, Unstorable, decode, encode, same_payload};

values! {
    struct Product { id: i64, name: String, tags: Vec<String>, stock: Option<u16>, state: State }
    enum State { Draft, Priced(f64), Sold { to: u8 } }
    enum Chain { End, Link(Box<Chain>) }
}

fn chain(links: usize) -> Chain {
    (0..links).fold(Chain::End, |rest, _| Chain::Link(Box::new(rest)))
}

#[test]
fn the_bytes_of_a_value_never_change() {
    let product = Product {
        id: -300,
        name: "tea".into(),
        tags: vec!["hot".into()],
        stock: None,
        state: State::Sold { to: 200 },
    };
    let golden = b"\x85\xa2id\xd1\xfe\xd4\xa4name\xa3tea\xa4tags\x91\xa3hot\xa5stock\xc0\
        \xa5state\x81\xa4Sold\x81\xa2to\xcc\xc8";
    assert_eq!(bytes(&product), golden);
    assert_eq!(bytes(&State::Draft), b"\xa5Draft");
    assert_eq!(
        bytes(&State::Priced(1.5)),
        b"\x81\xa6Priced\xcb\x3f\xf8\0\0\0\0\0\0"
    );
}

#[test]
fn the_types_that_rows_are_made_of_come_back() {
    assert_comes_back(uuid::Uuid::from_u128(7));
    assert_comes_back(chrono::DateTime::from_timestamp(1_700_000_000, 123).unwrap());
    assert_comes_back(json!({"a": [1, -2, 0.5, null], "b": {"c": "d"}}));
    assert_comes_back((u128::MAX, i128::MIN, 'é', (), f32::MIN_POSITIVE));
    assert_comes_back(BTreeMap::from([((1, true), Ok::<_, String>(2))]));
    assert_comes_back(std::time::Duration::new(5, 6));
    assert_comes_back("::1".parse::<IpAddr>().unwrap());
}

#[test]
fn fields_may_be_skipped_renamed_and_reordered() {
    values! {
        struct Sparse {
            #[serde(default, skip_serializing_if = "Option::is_none")]
            first: Option<u8>,
            #[serde(rename = "a name that is longer than thirty-one bytes", alias = "old")]
            second: u8,
            third: u8,
        }
        struct Forward { a: u8, b: u8, c: u8 }
        struct Backward { c: u8, b: u8, a: u8 }
    }
    assert_comes_back(Sparse {
        first: None,
        second: 2,
        third: 3,
    });
    let read = decode(&bytes(&Forward { a: 1, b: 2, c: 3 }));
    assert_eq!(read, Some(Backward { c: 3, b: 2, a: 1 }));
}

#[test]
fn a_type_with_two_forms_comes_back_from_inside_a_tagged_enum() {
    values! {
        #[serde(tag = "type")]
        enum Event { Login { from: IpAddr } }
    }
    let from = "10.0.0.1".parse().unwrap();
    let login = Event::Login { from };
    assert_eq!(
        bytes(&login),
        b"\xc1\x82\xa4type\xa5Login\xa4from\xa810.0.0.1"
    );
    assert_comes_back(login);
}

#[test]
fn a_nan_is_stored_though_it_equals_nothing() {
    assert!(decode::<Vec<f64>>(&bytes(&vec![f64::NAN])).unwrap()[0].is_nan());
}

#[test]
fn some_of_nothing_is_refused() {
    fn refusal(value: impl crate::Value) -> Result<(), Unstorable> {
        encode(&value, NO_LIMIT, &mut Vec::new())
    }
    assert_eq!(refusal(Some(None::<u8>)), Err(Unstorable::SomeOfNothing));
    assert_eq!(refusal(vec![Some(())]), Err(Unstorable::SomeOfNothing));
    assert_eq!(refusal(Some(json!(null))), Err(Unstorable::SomeOfNothing));
    assert_eq!(refusal(Some(Some(1))), Ok(()));
}

#[test]
fn a_value_that_would_lose_a_field_is_refused() {
    values! {
        struct Skipped { #[serde(skip)] secret: u8 }
        struct NeverWritten { #[serde(skip_serializing)] secret: u8 }
    }
    assert_eq!(try_bytes(&Skipped { secret: 1 }), Err(Unstorable::Altered));
    assert_comes_back(Skipped { secret: 0 });
    let refusal = try_bytes(&NeverWritten { secret: 1 });
    assert_eq!(refusal, Err(Unstorable::Undecodable));
}

#[test]
fn the_size_limit_is_exact_and_a_refusal_appends_nothing() {
    let value = vec!["abc".to_owned(); 3];
    let mut out = b"head".to_vec();
    assert_eq!(encode(&value, 12, &mut out), Err(Unstorable::TooLarge(12)));
    assert_eq!(out, b"head");
    assert_eq!(encode(&value, 13, &mut out), Ok(()));
    assert_eq!(out.len(), 4 + 13);
}

#[test]
fn an_endless_value_is_refused_at_the_limit() {
    #[derive(Clone, PartialEq, Deserialize)]
    struct Endless;
    impl Serialize for Endless {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(std::iter::repeat(0))
        }
    }
    let refusal = encode(&Endless, 1000, &mut Vec::new());
    assert_eq!(refusal, Err(Unstorable::TooLarge(1000)));
}

#[test]
fn the_nesting_limit_is_the_same_in_both_directions() {
    assert_comes_back(chain(MAX_DEPTH));
    let too_deep = chain(MAX_DEPTH + 1);
    assert_eq!(try_bytes(&too_deep), Err(Unstorable::TooDeep));
    let unchecked = rmp_serde::to_vec_named(&too_deep).unwrap();
    assert_eq!(decode::<Chain>(&unchecked), None);
}

#[test]
fn no_nesting_overflows_the_stack() {
    values! { struct Onion(Option<Box<Onion>>); }
    let arrays = vec![0x91; 1 << 20];
    assert_eq!(decode::<serde_json::Value>(&arrays), None);
    assert_eq!(decode::<Chain>(&b"\x81\xa4Link".repeat(1 << 18)), None);
    assert_eq!(decode::<Onion>(&[1]), None);
    assert!(!same_payload(&arrays, &vec![0x81; 1 << 20]));
}

#[test]
fn a_header_cannot_reserve_more_elements_than_the_input_has_bytes() {
    #[derive(Clone, PartialEq, Serialize)]
    struct Hint(usize);
    impl<'de> Deserialize<'de> for Hint {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_seq(Hint(0))
        }
    }
    impl<'de> serde::de::Visitor<'de> for Hint {
        type Value = Self;
        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a sequence")
        }
        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut seq: A) -> Result<Self, A::Error> {
            CLAIMED.set(CLAIMED.get() + seq.size_hint().unwrap());
            seq.next_element::<Self>().map(|_| self)
        }
    }
    thread_local!(static CLAIMED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    let nested_claims = b"\xdc\x01\x00".repeat(200);
    assert!(decode::<Hint>(&nested_claims).is_none());
    assert!(decode::<Hint>(b"\xdd\xff\xff\xff\xff").is_none());
    assert_eq!(CLAIMED.get(), 512);
}

#[test]
fn missing_or_extra_bytes_are_a_miss() {
    assert_eq!(decode::<(u8, u8)>(b"\x92\x01\x02"), Some((1, 2)));
    assert_eq!(decode::<(u8, u8)>(b"\x92\x01"), None);
    assert_eq!(decode::<(u8, u8)>(b"\x92\x01\x02\x03"), None);
    assert_eq!(decode::<(u8, u8)>(b"\x93\x01\x02\x03"), None);
}

#[test]
fn a_deserialize_that_panics_is_a_miss() {
    values! {
        #[serde(from = "u8")]
        struct Touchy(u8);
    }
    impl From<u8> for Touchy {
        fn from(byte: u8) -> Self {
            assert_ne!(byte, 13, "unlucky");
            Self(byte)
        }
    }
    assert_eq!(decode::<Touchy>(&[13]), None);
    assert_eq!(try_bytes(&Touchy(13)), Err(Unstorable::Undecodable));
}

#[test]
fn a_field_added_where_the_fingerprint_cannot_see_is_still_a_miss() {
    values! {
        struct Old { id: u8 }
        struct New { id: u8, discount: Option<u8> }
        struct Flat<T> { #[serde(flatten)] inner: T }
        #[serde(untagged)]
        enum Untagged<T> { One(T) }
        #[serde(tag = "t")]
        enum Internal<T> { One(T) }
        #[serde(tag = "t", content = "c")]
        enum Adjacent<T> { One(T) }
    }
    macro_rules! assert_misses {
        ($type:ident, $old:expr) => {
            assert_comes_back($old);
            assert_eq!(decode::<$type<New>>(&bytes(&$old)), None);
        };
    }
    assert_misses!(
        Flat,
        Flat {
            inner: Old { id: 1 }
        }
    );
    assert_misses!(Untagged, Untagged::One(Old { id: 1 }));
    assert_misses!(Internal, Internal::One(Old { id: 1 }));
    assert_misses!(Adjacent, Adjacent::One(Old { id: 1 }));
}

#[test]
fn payloads_are_compared_without_regard_to_hash_order() {
    let build = |last: u32| -> HashMap<u32, HashSet<u32>> {
        (0..50)
            .map(|n| (n, (n..n + 9).chain([last]).collect()))
            .collect()
    };
    let (one, same, other) = (bytes(&build(99)), bytes(&build(99)), bytes(&build(98)));
    assert_ne!(one, same);
    assert!(same_payload(&one, &same));
    assert!(!same_payload(&one, &other));
}

#[test]
fn values_that_swapped_their_keys_differ() {
    let one = bytes(&BTreeMap::from([(1, 2), (3, 4)]));
    assert!(!same_payload(
        &one,
        &bytes(&BTreeMap::from([(1, 4), (3, 2)]))
    ));
    assert!(!same_payload(
        &one,
        &bytes(&BTreeMap::from([(2, 1), (4, 3)]))
    ));
}
