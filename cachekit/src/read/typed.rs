//! A [`Lookup`] with the caller's types around it. This is all that is compiled for each function.
//!
//! An `Err` here holds the function's own `Err`. That may not be `Send`, so it crosses no await.

use std::ops::ControlFlow;
use std::pin::Pin;

use super::{Call, EarlyRead, Lookup};
use crate::erased::{erase, unerase};
use crate::key::Key;
use crate::returned::{Returned, ReturnedRows, Rows, rejoin};
use crate::value::Value;

/// The hit that `early` found, or else the `rest` of the call. That is boxed, so that a hit's future
/// need not hold a [`Lookup`].
#[inline]
pub(crate) fn hit_or<'a, V: Value, R: Returned<V>, F: Future>(
    (call, key): (Call<'a>, &'a Key),
    early: EarlyRead,
    rest: impl FnOnce(Lookup<'a>) -> F,
) -> ControlFlow<R, Pin<Box<F>>> {
    match Lookup::after(early, (call, key), R::OPTIONAL) {
        ControlFlow::Break(hit) => ControlFlow::Break(rejoin(unerase(hit))),
        ControlFlow::Continue(lookup) => ControlFlow::Continue(Box::pin(rest(lookup))),
    }
}

pub(crate) async fn load_one<V: Value, R: Returned<V>>(
    lookup: &mut Lookup<'_>,
    load: Pin<&mut impl Future<Output = R>>,
) -> Result<R, R> {
    lookup.search().await;
    if let Some(hit) = served_one(lookup) {
        return Ok(hit);
    }
    run_one(lookup, load).await
}

pub(crate) async fn run_one<V: Value, R: Returned<V>>(
    lookup: &mut Lookup<'_>,
    load: Pin<&mut impl Future<Output = R>>,
) -> Result<R, R> {
    let value = R::split(lookup.load(load).await)?;
    lookup.fill(&[erase(value.as_ref())]).await;
    Ok(served_one(lookup).unwrap_or_else(|| rejoin(value)))
}

pub(crate) fn served_one<V: Value, R: Returned<V>>(lookup: &mut Lookup<'_>) -> Option<R> {
    R::join(unerase(lookup.take_served(0)?))
}

pub(crate) async fn load_many<
    Id: Clone,
    V: Value,
    R: ReturnedRows<Id, V>,
    F: Future<Output = R>,
>(
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
    load: impl FnOnce(Vec<Id>) -> F,
) -> Result<R, R> {
    lookup.search().await;
    if let Some(rows) = served_many(lookup, ids) {
        return Ok(rows);
    }
    let missing = lookup.missing().map(|place| ids[place].clone()).collect();
    let mut rows = R::split(lookup.load(load(missing)).await)?;
    let loaded: Vec<_> = lookup
        .missing()
        .map(|place| erase(rows.row(&ids[place])))
        .collect();
    lookup.fill(&loaded).await;
    add_served(&mut rows, lookup, ids);
    Ok(R::join(rows))
}

pub(crate) fn served_many<Id, V: Value, R: ReturnedRows<Id, V>>(
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
) -> Option<R> {
    lookup.is_complete().then(|| {
        let mut rows = R::Map::default();
        add_served(&mut rows, lookup, ids);
        R::join(rows)
    })
}

fn add_served<Id, V: Value>(
    rows: &mut impl Rows<Id, V>,
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
) {
    rows.make_room(ids.len());
    let row = |(place, id)| Some((id, unerase(lookup.take_served(place)?)?));
    rows.extend(ids.drain(..).enumerate().filter_map(row));
}
