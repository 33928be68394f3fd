//! `cachekit evict` and `cachekit clear`.

use std::fmt;

use cachekit::{Eviction, Key};
use clap::Args;
use serde::Serialize;

use crate::failure::Failure;
use crate::options::Options;
use crate::output::Report;
use crate::safe_text::one_line;

#[derive(Args)]
pub struct Evict {
    /// Keys without the namespace, such as product:42
    #[arg(value_name = "KEY", required_unless_present = "tags")]
    keys: Vec<Key>,
    /// Evict every entry that carries this tag; may be repeated
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<Key>,
}

#[derive(Serialize)]
pub struct Evicted {
    namespace: String,
    keys: Vec<String>,
    tags: Vec<String>,
    cleared: bool,
}

impl Evict {
    pub async fn run(self, options: &Options) -> Result<Evicted, Failure> {
        let texts = |keys: &[Key]| keys.iter().map(Key::to_string).collect();
        let evicted = Evicted {
            namespace: options.namespace().to_owned(),
            keys: texts(&self.keys),
            tags: texts(&self.tags),
            cleared: false,
        };
        let keys = Eviction::new().keys(self.keys);
        let eviction = self.tags.into_iter().fold(keys, Eviction::tag);
        options.cache()?.try_evict([eviction]).await?;
        Ok(evicted)
    }
}

pub async fn clear(options: &Options) -> Result<Evicted, Failure> {
    options.cache()?.try_evict([Eviction::new().all()]).await?;
    Ok(Evicted {
        namespace: options.namespace().to_owned(),
        keys: Vec::new(),
        tags: Vec::new(),
        cleared: true,
    })
}

impl Report for Evicted {}

impl fmt::Display for Evicted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = one_line(&self.namespace);
        for key in &self.keys {
            writeln!(f, "evicted {key} in namespace {namespace}")?;
        }
        for tag in &self.tags {
            writeln!(f, "evicted the tag {tag} in namespace {namespace}")?;
        }
        if self.cleared {
            writeln!(f, "cleared namespace {namespace}")?;
        }
        Ok(())
    }
}
