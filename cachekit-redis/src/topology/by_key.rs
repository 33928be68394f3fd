//! Divides a call's steps for servers on which a script may not span slots.

use cachekit::backend::{Reply, Step};
use foldhash::{HashMap, HashMapExt};
use futures_util::future::join_all;

/// Calls `apply` for each key, with that key's steps in order. Returns one reply for each step.
pub(super) async fn apply_by_key<E, Applied: Future<Output = Result<Vec<Reply>, E>>>(
    steps: &[Step],
    apply: impl Fn(Vec<Step>) -> Applied,
) -> Result<Vec<Reply>, E> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut group_of_key = HashMap::with_capacity(steps.len());
    for (index, step) in steps.iter().enumerate() {
        let group = *group_of_key.entry(&step.key).or_insert(groups.len());
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].push(index);
    }
    let steps_of = |group: &Vec<usize>| group.iter().map(|&index| steps[index].clone()).collect();
    let calls = Vec::from_iter(groups.iter().map(|group| apply(steps_of(group))));
    // A shard that fails must not cancel the evictions that are on their way to the others.
    let answers: Result<Vec<_>, _> = join_all(calls).await.into_iter().collect();
    let mut replies = vec![Reply::Done; steps.len()];
    for (&index, reply) in groups.iter().flatten().zip(answers?.into_iter().flatten()) {
        replies[index] = reply;
    }
    Ok(replies)
}
