//! Which transaction a call runs in. Its type holds what is known at compile time.

use std::marker::PhantomData;

use crate::UnitOfWork;

/// A call's transaction, in the [`State`] `S`.
#[derive(Clone, Copy)]
pub struct CallerTx<'a, S> {
    work: Option<&'a UnitOfWork>,
    in_transaction: bool,
    state: PhantomData<S>,
}

/// Where an attribute without `tx` or `autocommit` starts.
pub const UNSTATED: CallerTx<'static, Unstated> = CallerTx::new(None, false);
/// Where an attribute with `autocommit` starts.
pub const AUTOCOMMIT: CallerTx<'static, Autocommit> = CallerTx::new(None, false);

impl<'a, S> CallerTx<'a, S> {
    #[inline]
    pub(super) const fn new(work: Option<&'a UnitOfWork>, in_transaction: bool) -> Self {
        Self {
            work,
            in_transaction,
            state: PhantomData,
        }
    }

    #[inline]
    pub fn in_transaction(self) -> bool {
        self.in_transaction
    }

    /// Adds that a connection among the arguments is, or is not, in a transaction.
    #[inline]
    pub fn or(mut self, in_transaction: bool) -> Self {
        self.in_transaction |= in_transaction;
        self
    }

    #[inline]
    pub fn work(self) -> Option<&'a UnitOfWork>
    where
        S: Unambiguous,
    {
        self.work
    }

    #[inline]
    pub fn evicts_durably(self)
    where
        S: HasOutbox,
    {
    }
}

pub trait State {
    /// The state once an argument turns out to be a transaction in the state `W`.
    type With<W: State>: State;
}

macro_rules! states {
    ($($(#[$doc:meta])* $state:ident => $with:ty,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $state;

        impl State for $state {
            type With<W: State> = $with;
        }
    )*};
}

states! {
    /// Nothing says that there is a transaction, or that there is none.
    Unstated => W,
    /// The attribute says that there is none. A whole block may have said so, so a transaction
    /// among the arguments overrides it.
    Autocommit => W,
    /// There is one, with a queue.
    Queued => Ambiguous,
    /// There is one, of which only the `UnitOfWork` is known: it has no outbox.
    WorkOnly => Ambiguous,
    /// There is one in some calls, with a queue.
    Optional => Ambiguous,
    /// There may be one, but no single queue.
    Ambiguous => Ambiguous,
}

#[diagnostic::on_unimplemented(
    message = "this argument may be, or hold, a transaction that cachekit cannot follow",
    label = "say `autocommit` if it is not",
    note = "if it is, also take a `&mut UnitOfWork`, or say where one is with `tx = …`"
)]
pub trait TxStated {
    /// `T` itself. The compiler checks a bound on it only if this trait holds, so it gives one error.
    type Then<T: ?Sized>: ?Sized;
}

macro_rules! tx_stated {
    ($($state:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl TxStated for $state {
            type Then<T: ?Sized> = T;
        }
    )*};
}

tx_stated!(Autocommit, Queued, WorkOnly, Optional, Ambiguous);

#[diagnostic::on_unimplemented(
    message = "`#[puts]` cannot trust a value from inside its caller's transaction",
    label = "this may be, or hold, a transaction",
    note = "if it is, use `#[evicts]`, and read the entry back in an `after_commit` listener",
    note = "if it is not, say `autocommit`"
)]
pub trait CommitsByItself {}

#[diagnostic::on_unimplemented(
    message = "this writer has no single transaction to queue its evictions on",
    label = "say `tx = …` with the `Tx` or `UnitOfWork` that commits the write"
)]
pub trait Unambiguous {}

#[diagnostic::on_unimplemented(
    message = "`durable` needs a `Tx`, whose commit writes the outbox",
    label = "take a `&mut Tx<…>`, or remove this"
)]
pub trait HasOutbox {}

// `Ambiguous` has its own error, which is enough.
holds_for! {
    CommitsByItself: Autocommit;
    Unambiguous: Unstated, Autocommit, Queued, WorkOnly, Optional;
    HasOutbox: Queued, Ambiguous;
}
