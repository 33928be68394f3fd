//! What can happen to a key, and its name in logs.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Get(Got),
    Load(Loaded),
    Set,
    Refused(Refusal),
    Fence { raised: bool },
    Evict(Evicted),
}

/// How a read of the cache ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Got {
    NearHit,
    Hit,
    /// It shared another caller's load.
    Joined,
    /// The function failed, and the entry that it was to replace is served.
    Fallback,
    Miss,
    Refresh,
    Audit,
    Fenced,
    Unavailable,
    Bypass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loaded {
    Ok,
    Error,
    Cancelled,
}

/// Why a loaded value was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    LeaseLost,
    Older,
    Fenced,
    Unstorable,
    /// Something that it was built from may have changed, or has no generation yet.
    Dependency,
    NoRoom,
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evicted {
    Done,
    Failed,
    Retried,
    DoubleDelete,
    /// After a write whose outcome is unknown.
    Repeated,
}

impl Event {
    /// The `event` and `outcome` fields. Operators' tools depend on both.
    pub fn labels(self) -> (&'static str, &'static str) {
        match self {
            Self::Get(got) => ("cache_get", got.label()),
            Self::Load(Loaded::Ok) => ("db_read", "ok"),
            Self::Load(Loaded::Error) => ("db_read", "error"),
            Self::Load(Loaded::Cancelled) => ("db_read", "cancelled"),
            Self::Set => ("cache_set", "stored"),
            Self::Refused(refusal) => ("fill_refused", refusal.label()),
            Self::Fence { raised: true } => ("cache_fence", "raised"),
            Self::Fence { raised: false } => ("cache_fence", "failed"),
            Self::Evict(Evicted::Done) => ("cache_evict", "evicted"),
            Self::Evict(Evicted::Failed) => ("cache_evict", "failed"),
            Self::Evict(Evicted::Retried) => ("cache_evict", "retried"),
            Self::Evict(Evicted::DoubleDelete) => ("cache_evict", "double_delete"),
            Self::Evict(Evicted::Repeated) => ("cache_evict", "repeated"),
        }
    }
}

impl Got {
    fn label(self) -> &'static str {
        match self {
            Self::NearHit => "near_hit",
            Self::Hit => "hit",
            Self::Joined => "joined",
            Self::Fallback => "fallback",
            Self::Miss => "miss",
            Self::Refresh => "refresh",
            Self::Audit => "audit",
            Self::Fenced => "fenced",
            Self::Unavailable => "unavailable",
            Self::Bypass => "bypass",
        }
    }
}

impl Refusal {
    fn label(self) -> &'static str {
        match self {
            Self::LeaseLost => "lease_lost",
            Self::Older => "older",
            Self::Fenced => "fenced",
            Self::Unstorable => "unstorable",
            Self::Dependency => "dependency",
            Self::NoRoom => "no_room",
            Self::Unavailable => "unavailable",
        }
    }
}
