use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{bytes, values};
use crate::value::{decode, same_payload};

values! {
    enum Tree {
        Leaf,
        Signed(i64),
        Unsigned(u64),
        Wide(i128, u128),
        Text(String),
        Row { ratio: f64, mark: Option<char>, blob: Vec<u8> },
        List(Vec<Tree>),
        Map(BTreeMap<i16, Tree>),
        Flat(Flat),
    }
    struct Flat { #[serde(flatten)] rest: BTreeMap<String, bool> }
}

fn tree() -> impl Strategy<Value = Tree> {
    let text = || vec(any::<char>(), 0..90).prop_map(String::from_iter);
    let row = (-1e300..1e300, any::<Option<char>>(), any::<Vec<u8>>());
    let leaf = prop_oneof![
        Just(Tree::Leaf),
        (any::<i64>(), 0..64).prop_map(|(n, shift)| Tree::Signed(n >> shift)),
        (any::<u64>(), 0..64).prop_map(|(n, shift)| Tree::Unsigned(n >> shift)),
        any::<(i128, u128)>().prop_map(|(a, b)| Tree::Wide(a, b)),
        text().prop_map(Tree::Text),
        row.prop_map(|(ratio, mark, blob)| Tree::Row { ratio, mark, blob }),
        btree_map(text(), any::<bool>(), 0..20).prop_map(|rest| Tree::Flat(Flat { rest })),
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..18).prop_map(Tree::List),
            btree_map(any::<i16>(), inner, 0..4).prop_map(Tree::Map),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_comes_back_from_the_bytes_that_rmp_serde_writes(value in tree()) {
        let bytes = bytes(&value);
        prop_assert_eq!(&bytes, &rmp_serde::to_vec_named(&value).unwrap());
        prop_assert_eq!(decode(&bytes), Some(value));
    }

    #[test]
    fn any_truncated_payload_is_a_miss(value in tree(), cut: prop::sample::Index) {
        let bytes = bytes(&value);
        prop_assert_eq!(decode::<Tree>(&bytes[..cut.index(bytes.len())]), None);
    }

    // Calls the decoder itself, since `decode` would hide a panic.
    #[test]
    fn damaged_bytes_are_a_miss_or_what_rmp_serde_reads(
        value in tree(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let intact = bytes(&value);
        let mut damaged = intact.clone();
        for (at, byte) in damage {
            *at.get_mut(&mut damaged) = byte;
        }
        let mut decoder = crate::value::Decoder::new(&damaged, false, ());
        if let Ok(read) = <Tree as serde::Deserialize>::deserialize(&mut decoder) {
            let expected: Tree = rmp_serde::from_slice(&damaged).unwrap();
            prop_assert_eq!(format!("{read:?}"), format!("{expected:?}"));
        }
        prop_assert_eq!(same_payload(&intact, &damaged), intact == damaged);
    }
}
