use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU32;

use chrono::{DateTime, NaiveDate, Utc};
use uuid::Uuid;

use super::values;
use crate::value::fingerprint;

values! {
    struct Old { id: i64 }
    struct New { id: i64, discount: Option<u8> }
}

/// Asserts that a change to `T` is seen from each of these types.
macro_rules! assert_sees_into {
    ($($outer:ty),* $(,)?) => {$({
        type Outer<T> = $outer;
        assert_ne!(fingerprint::<Outer<Old>>(), fingerprint::<Outer<New>>(), stringify!($outer));
    })*};
}

#[test]
fn fingerprints_never_change() {
    values! {
        struct Order { id: u64, lines: Vec<(String, f32)>, state: State, parent: Option<Box<Order>> }
        enum State { Open, Paid(i32), Sent { to: BTreeMap<String, bool> } }
    }
    let hash = |text: &str| xxhash_rust::xxh3::xxh3_64(text.as_bytes());
    assert_eq!(fingerprint::<Old>(), hash("struct 2:id\ni64\n"));
    let order = "struct 2:id 5:lines 6:parent 5:state\nu64\nsequence\noption\n\
        enum 4:Open 4:Paid 4:Sent\ntuple 2\nas 0\nunit variant\ni32\nstruct 2:to\n\
        text\nf32\nmap\ntext\nbool\n";
    assert_eq!(fingerprint::<Order>(), hash(order));
}

#[test]
fn every_change_of_name_or_kind_is_a_new_fingerprint() {
    values! {
        struct Renamed { key: i64 }
        struct Narrowed { id: i32 }
        struct Optional { id: Option<i64> }
        struct Text { id: String }
        enum Two { A, B }
        enum Three { A, B, C }
        enum Other { A, C }
        enum WithData { A, B(u8) }
    }
    let all = [
        fingerprint::<Old>(),
        fingerprint::<New>(),
        fingerprint::<Renamed>(),
        fingerprint::<Narrowed>(),
        fingerprint::<Optional>(),
        fingerprint::<Text>(),
        fingerprint::<Two>(),
        fingerprint::<Three>(),
        fingerprint::<Other>(),
        fingerprint::<WithData>(),
        fingerprint::<Vec<Old>>(),
        fingerprint::<(Old, New)>(),
        fingerprint::<(New, Old)>(),
    ];
    let distinct = std::collections::BTreeSet::from(all);
    assert_eq!(distinct.len(), all.len());
}

#[test]
fn the_name_of_a_type_and_the_order_of_its_fields_do_not_matter() {
    values! { struct Moved { discount: Option<u8>, id: i64 } }
    assert_eq!(fingerprint::<Moved>(), fingerprint::<New>());
    assert_eq!(
        fingerprint::<HashMap<String, Old>>(),
        fingerprint::<BTreeMap<Box<str>, Box<Old>>>()
    );
}

#[test]
fn a_change_is_seen_through_every_container() {
    values! {
        struct Newtype<T>(T);
        struct Pair<T>(u8, T);
        enum InNewtype<T> { A, B(T) }
        enum InTuple<T> { A, B(u8, T) }
        enum InStruct<T> { A, B { x: u8, y: T } }
    }
    assert_sees_into!(
        Vec<Option<T>>,
        [T; 3],
        BTreeMap<Uuid, T>,
        HashMap<NaiveDate, Vec<T>>,
        Result<u8, T>,
        Newtype<Newtype<T>>,
        Pair<T>,
        InNewtype<T>,
        InTuple<T>,
        InStruct<T>,
    );
}

#[test]
fn two_uses_of_one_generic_type_are_both_explored() {
    values! {
        struct Page<T> { items: Vec<T> }
        struct Both<T> { a: Page<u8>, b: Page<T> }
    }
    assert_sees_into!(Both<T>, Page<Page<Page<T>>>);
}

values! {
    struct Picky {
        id: Uuid,
        #[serde(alias = "created")]
        at: DateTime<Utc>,
        day: NaiveDate,
        count: NonZeroU32,
        address: IpAddr,
        extra: serde_json::Value,
    }
    #[serde(try_from = "String")]
    struct Impossible(String);
}

impl TryFrom<String> for Impossible {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("no text will do")
    }
}

#[test]
fn a_type_that_refuses_its_input_hides_no_field_after_it() {
    values! { struct Row<T> { a: Picky, b: Impossible, z: T } }
    assert_sees_into!(Row<T>);
}

#[test]
fn later_elements_of_a_tuple_are_reached_past_picky_ones() {
    values! { enum Either { No(Impossible), Yes(Picky) } }
    assert_sees_into!(
        (Uuid, T),
        (Picky, Vec<T>),
        (Picky, (Picky, u8, T)),
        (Either, T),
        (Option<Impossible>, T),
    );
}

#[test]
fn a_tuple_element_that_cannot_be_made_ends_the_search() {
    values! { struct Row<T> { a: (Picky, Impossible, u8), b: T } }
    assert_sees_into!(Row<T>, (T, Impossible, u8));
}

#[test]
fn recursive_types_are_explored_to_the_end() {
    values! {
        struct Node<T> { children: Vec<Node<T>>, next: Option<Box<Node<T>>>, value: T }
        enum Expr<T> { Add(Box<Expr<T>>, Box<Expr<T>>, T), Neg(Box<Expr<T>>), Zero }
        #[serde(transparent)]
        struct Nest(Vec<Nest>);
    }
    assert_sees_into!(Node<T>, Expr<T>, (Nest, T));
}

#[test]
fn a_type_with_trillions_of_paths_takes_one_probe_for_each_field() {
    values! { struct Fan<T> { a: Vec<T>, b: Vec<T>, c: Vec<T>, d: Vec<T>, e: Vec<T>, f: Vec<T> } }
    type Four<T> = Fan<Fan<Fan<Fan<T>>>>;
    assert_sees_into!(Four<Four<Four<Four<T>>>>);
}
