//! The public face: starting, standing by, reconnecting and stopping.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use cachekit::Cache;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use crate::checkpoint::Checkpoints;
use crate::config::Config;
use crate::error::Error;
use crate::follow::{Follower, in_time};
#[cfg(feature = "mysql")]
use crate::mysql;
#[cfg(feature = "postgres")]
use crate::postgres;
use crate::rule::Rule;
use crate::source::Session;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// Creating a slot waits for every transaction that is open.
const OPEN_LIMIT: Duration = Duration::from_secs(120);
/// How long the batch in hand may take once the follower has been asked to stop.
const STOP_LIMIT: Duration = Duration::from_secs(3);

/// Follows a database's log and evicts the entries of the rows that change.
///
/// Any number of copies may run: one follows, and the others wait to take over. See the
/// [crate's documentation](crate) for an example.
pub struct Cdc {
    cache: Cache,
    address: Address,
    config: Config,
    status: watch::Sender<Status>,
}

/// What a [`Cdc`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It has not yet reached both servers and passed its checks.
    Starting,
    /// Another copy is following, or the cache is disabled.
    Standby,
    /// Every change from now on will be evicted.
    Following,
    /// It has lost a server, and will go on from where it was.
    Reconnecting,
}

enum Address {
    #[cfg(feature = "postgres")]
    Postgres(Box<postgres::Address>),
    #[cfg(feature = "mysql")]
    MySql(mysql::Address),
}

impl Address {
    fn parse(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|error| Error::Url(error.to_string()))?;
        match url.scheme() {
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Ok(Self::Postgres(postgres::Address::new(&url)?.into())),
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => Ok(Self::MySql(mysql::Address::new(&url)?)),
            #[cfg(not(feature = "postgres"))]
            "postgres" | "postgresql" => Err(Error::Url(
                "turn on cachekit-cdc's `postgres` feature".into(),
            )),
            #[cfg(not(feature = "mysql"))]
            "mysql" | "mariadb" => Err(Error::Url("turn on cachekit-cdc's `mysql` feature".into())),
            _ => Err(Error::Url(
                "change data capture needs a postgres://, mysql:// or mariadb:// URL".into(),
            )),
        }
    }
}

impl Cdc {
    /// Prepares to follow the database at `database_url`, a URL as sqlx takes it. It connects
    /// to nothing yet.
    pub fn new(cache: Cache, database_url: &str, config: Config) -> Result<Self, Error> {
        Ok(Self {
            cache,
            address: Address::parse(database_url)?,
            config,
            status: watch::Sender::new(Status::Starting),
        })
    }

    /// Reports what it is doing, for a readiness check or a test. The channel closes when it stops.
    ///
    /// ```no_run
    /// # use cachekit_cdc::{Cdc, Status};
    /// # async fn example(cdc: Cdc) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut status = cdc.status();
    /// tokio::spawn(cdc.run(std::future::pending()));
    /// status.wait_for(|status| *status == Status::Following).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Checks the server's settings, the privileges and the tables, and changes nothing.
    ///
    /// [`run`](Self::run) begins with the same check.
    pub async fn check(&self) -> Result<(), Error> {
        let (name, rules) = (self.name(), &self.config.rules);
        match &self.address {
            #[cfg(feature = "postgres")]
            Address::Postgres(at) => checked::<postgres::Postgres>(at, name, rules)
                .await
                .map(drop),
            #[cfg(feature = "mysql")]
            Address::MySql(at) => checked::<mysql::MySql>(at, name, rules).await.map(drop),
        }
    }

    /// Follows the log until `stop` completes, then stores its position and returns.
    ///
    /// It fails only at the start, for a fault that waiting would not mend, and logs that too.
    /// After that it logs failures and tries again. Dropping the future loses nothing: some
    /// evictions are repeated.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        // A disabled cache confirms every eviction, and must not consume changes that others need.
        if !self.cache.is_enabled() {
            self.status.send_replace(Status::Standby);
            stop.await;
            return Ok(());
        }
        let (stopping, stopped) = watch::channel(false);
        let mut follower = Follower {
            checkpoints: Checkpoints::new(self.cache.clone(), self.name()),
            cache: self.cache.clone(),
            status: self.status.clone(),
            stop: stopped,
            current_at: Instant::now(),
            next_warning: Instant::now(),
        };
        let mut work = pin!(self.persevere(&mut follower));
        tokio::select! {
            result = &mut work => return result,
            () = stop => {}
        }
        stopping.send_replace(true);
        if *self.status.borrow() != Status::Following {
            return Ok(());
        }
        timeout(STOP_LIMIT, work).await.unwrap_or(Ok(()))
    }

    async fn persevere(&self, follower: &mut Follower) -> Result<(), Error> {
        let mut pause = FIRST_RETRY;
        while !*follower.stop.borrow() {
            let result = match &self.address {
                #[cfg(feature = "postgres")]
                Address::Postgres(at) => self.attempt::<postgres::Postgres>(at, follower).await,
                #[cfg(feature = "mysql")]
                Address::MySql(at) => self.attempt::<mysql::MySql>(at, follower).await,
            };
            let Err(error) = result else { continue };
            let status = *self.status.borrow();
            if status != Status::Starting {
                follower.set_status(Status::Reconnecting);
            }
            match status {
                Status::Starting if error.needs_an_operator() => {
                    tracing::error!(error = error.to_string(), "change data capture has stopped");
                    return Err(error);
                }
                Status::Following => pause = FIRST_RETRY,
                _ => pause = (pause * 2).min(SLOWEST_RETRY),
            }
            let lag = follower.current_at.elapsed();
            follower.report_lag(lag);
            let error = error.to_string();
            tracing::warn!(
                error,
                ?lag,
                "change data capture is interrupted, and will try again"
            );
            sleep(pause).await;
        }
        Ok(())
    }

    async fn attempt<S: Session>(
        &self,
        address: &S::Address,
        follower: &mut Follower,
    ) -> Result<(), Error> {
        let (name, rules) = (self.name(), &self.config.rules);
        let starting = *self.status.borrow() == Status::Starting;
        let mut session: S = if starting {
            checked(address, name, rules).await?
        } else {
            in_time(S::connect(address, name)).await?
        };
        // A copy that cannot evict must neither create a slot nor keep a standby waiting.
        self.cache.ping().await?;
        follower.stand_by(&mut session).await?;
        let opening = timeout(OPEN_LIMIT, session.open(rules, &mut follower.checkpoints));
        let too_slow = "its log did not open in time; is a long transaction in the way?";
        let log = opening.await.map_err(|_| Error::unavailable(too_slow))??;
        follower.follow(log).await
    }

    fn name(&self) -> &str {
        self.config.name().unwrap_or(self.cache.namespace())
    }
}

async fn checked<S: Session>(address: &S::Address, name: &str, rules: &[Rule]) -> Result<S, Error> {
    let mut session = in_time(S::connect(address, name)).await?;
    Error::unless_empty(in_time(session.check(rules)).await?)?;
    Ok(session)
}

/// Leaves out the database's URL, which may hold a password.
impl fmt::Debug for Cdc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cdc")
            .field("name", &self.name())
            .field("status", &*self.status.borrow())
            .finish_non_exhaustive()
    }
}

/// Drops the Postgres replication slot and publication of the follower called `name`, and
/// describes each thing that it dropped.
///
/// `name` is the config's [`name`](Config::name), or else the cache's namespace. A slot that
/// nobody reads keeps WAL until the disk is full, so call this when you retire a follower. It
/// refuses while a copy is running. On MySQL and MariaDB there is nothing to drop.
#[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
pub async fn remove(database_url: &str, name: &str) -> Result<Vec<String>, Error> {
    match Address::parse(database_url)? {
        #[cfg(feature = "postgres")]
        Address::Postgres(address) => in_time(postgres::remove(&address, name)).await,
        #[cfg(feature = "mysql")]
        Address::MySql(_) => Ok(Vec::new()),
    }
}
