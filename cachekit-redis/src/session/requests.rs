//! The kinds of request, and how several callers' requests of one kind become one.

use bytes::Bytes;
use cachekit::backend::{Reading, Reply, Step};
use foldhash::{HashMap, HashMapExt};

use crate::connection::{Channel, Part};
use crate::error::Failure;
use crate::script;
use crate::topology::Primaries;

pub(crate) trait Request: Send + Sync + Sized + 'static {
    type Server: Sync;
    type Answer: Send + 'static;

    /// A batch takes no more callers once it has this many requests.
    const BATCH_LEN: usize;

    /// The bytes of value that it sends.
    fn size(&self) -> usize {
        0
    }

    /// The bytes of value that it brought back.
    fn answer_size(_: &Self::Answer) -> usize {
        0
    }

    /// Returns one answer for each request of `batch`.
    fn send(
        server: &Self::Server,
        batch: Vec<&Self>,
    ) -> impl Future<Output = Result<Vec<Self::Answer>, Failure>> + Send;
}

/// A key to read.
impl Request for Bytes {
    type Server = Primaries;
    type Answer = Reading;

    const BATCH_LEN: usize = 256;

    fn answer_size(reading: &Reading) -> usize {
        reading.bytes.as_ref().map_or(0, Bytes::len)
    }

    async fn send(server: &Primaries, batch: Vec<&Self>) -> Result<Vec<Reading>, Failure> {
        read_each_once(server, batch, Part::Whole).await
    }
}

/// A key of which only the head is wanted.
pub(crate) struct Head(pub Bytes);

impl Request for Head {
    type Server = Primaries;
    type Answer = Reading;

    const BATCH_LEN: usize = 256;

    async fn send(server: &Primaries, batch: Vec<&Self>) -> Result<Vec<Reading>, Failure> {
        let keys = batch.into_iter().map(|head| &head.0).collect();
        read_each_once(server, keys, Part::Head).await
    }
}

/// Returns one reading for each key of `batch`, and asks the server once for a repeated key.
async fn read_each_once(
    server: &Primaries,
    batch: Vec<&Bytes>,
    part: Part,
) -> Result<Vec<Reading>, Failure> {
    // The usual batch of one caller: its key and its namespace's stamp.
    if let [first, second] = batch[..] {
        return server.read(&[first, second], part).await;
    }
    let mut distinct = Vec::with_capacity(batch.len());
    let mut place_of_key = HashMap::with_capacity(batch.len());
    let places = batch.iter().map(|key| {
        *place_of_key.entry(&key[..]).or_insert_with(|| {
            distinct.push(&key[..]);
            distinct.len() - 1
        })
    });
    let places: Vec<usize> = places.collect();
    let mut readings = server.read(&distinct, part).await?;
    if distinct.len() == batch.len() {
        return Ok(readings);
    }
    // Move each value to the last caller that wants it: the first clone of a `Bytes` allocates.
    let mut wanted = vec![0_usize; distinct.len()];
    for &place in &places {
        wanted[place] += 1;
    }
    let answers = places.iter().map(|&place| {
        wanted[place] -= 1;
        let reading = &mut readings[place];
        let bytes = match wanted[place] {
            0 => reading.bytes.take(),
            _ => reading.bytes.clone(),
        };
        Reading { bytes, ..*reading }
    });
    Ok(answers.collect())
}

impl Request for Step {
    type Server = (Primaries, Channel);
    type Answer = Reply;

    const BATCH_LEN: usize = 128;

    fn size(&self) -> usize {
        script::payload_len(self)
    }

    async fn send(
        (server, channel): &Self::Server,
        batch: Vec<&Self>,
    ) -> Result<Vec<Reply>, Failure> {
        server.apply(*channel, &batch).await
    }
}

/// Asks whether every primary answers.
pub(crate) struct PingAll;

impl Request for PingAll {
    type Server = Primaries;
    type Answer = ();

    const BATCH_LEN: usize = 256;

    async fn send(server: &Primaries, batch: Vec<&Self>) -> Result<Vec<()>, Failure> {
        server.ping_all().await?;
        Ok(vec![(); batch.len()])
    }
}
