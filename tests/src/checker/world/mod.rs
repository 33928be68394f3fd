//! The servers and processes of one run.

mod nemesis;
mod redis_faults;

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use cachekit_tests::host::Process;
use cachekit_tests::{Cluster, Postgres, PostgresReplica, Proxy, Redis, Sentinel, eventually_some};
use sqlx::PgPool;

pub use nemesis::Nemesis;

use crate::history::{Actor, COORDINATOR, Recorder, Streams, What};
use crate::instance::{Assignment, START_WRITING, STOP_WRITING};
use crate::plan::{Fault, Plan, Topology};
use crate::service::database::create_tables;

const FOLLOWERS: usize = 2;

enum Servers {
    Standalone(Box<Redis>),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
}

struct Instance {
    actor: Actor,
    process: Process,
}

pub struct World {
    // The processes come first, so that they are dropped before their servers.
    instances: Vec<Instance>,
    followers: Vec<Process>,
    /// One for each instance, or none.
    links: Vec<Proxy>,
    servers: Servers,
    replica: Option<PostgresReplica>,
    postgres: Postgres,
    pub pool: PgPool,
    pub recorder: Recorder,
    plan: Plan,
    streams: Streams,
    last_actor: Actor,
}

impl World {
    pub async fn start(plan: &Plan, streams: Streams) -> anyhow::Result<Self> {
        let topology = plan.topology()?;
        let postgres = Postgres::start().await;
        let pool = PgPool::connect(&postgres.url()).await?;
        create_tables(&pool).await?;
        let replica = match plan.has(Fault::ReplicaLag) {
            true => Some(postgres.replica().await),
            false => None,
        };
        let servers = match topology {
            Topology::Standalone | Topology::Proxied => {
                Servers::Standalone(Redis::start().await.into())
            }
            Topology::Sentinel => {
                Servers::Sentinel(Sentinel::start_with(Redis::builder(), 3).await.into())
            }
            Topology::Cluster => Servers::Cluster(Cluster::start_replicated().await),
        };
        let mut world = Self {
            instances: Vec::new(),
            followers: Vec::new(),
            links: Vec::new(),
            servers,
            replica,
            postgres,
            pool,
            recorder: streams.open(COORDINATOR).into_recorder(),
            plan: plan.clone(),
            streams,
            last_actor: COORDINATOR,
        };
        if topology == Topology::Proxied {
            let port = world.redis().port();
            world
                .links
                .resize_with(plan.instances.into(), || Proxy::to(port));
        }
        if plan.strategy.has_followers() {
            cachekit::outbox::migrate(&world.pool).await?;
            world.followers = (0..FOLLOWERS).map(|_| world.spawn_follower()).collect();
        }
        world.instances = (0..plan.instances.into())
            .map(|slot| world.spawn_instance(slot))
            .collect();
        world.set_writing(true);
        Ok(world)
    }

    /// Fails if a process has ended by itself.
    pub fn check_processes(&mut self) -> anyhow::Result<()> {
        let instances = self
            .instances
            .iter_mut()
            .map(|instance| &mut instance.process);
        match instances
            .chain(&mut self.followers)
            .find_map(Process::exit_status)
        {
            Some(status) => anyhow::bail!("a process ended by itself: {status}"),
            None => Ok(()),
        }
    }

    /// Lets each instance finish its calls, so that one that hangs is reported.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        self.check_processes()?;
        for instance in &mut self.instances {
            instance
                .process
                .child()
                .stdin
                .take()
                .context("an instance has a standard input")?;
        }
        for Instance { actor, process } in &mut self.instances {
            let ended = || std::future::ready(process.exit_status());
            let status = eventually_some("an instance stops", ended).await;
            ensure!(status.success(), "instance {actor} ended with {status}");
        }
        Ok(())
    }

    fn redis(&self) -> &Redis {
        match &self.servers {
            Servers::Standalone(redis) => redis,
            _ => unreachable!("the faults decided the topology"),
        }
    }

    fn set_writing(&mut self, is_writing: bool) {
        for slot in 0..self.instances.len() {
            self.set_writing_of(slot, is_writing);
        }
    }

    fn set_writing_of(&mut self, slot: usize, is_writing: bool) {
        let order = if is_writing {
            START_WRITING
        } else {
            STOP_WRITING
        };
        if let Some(orders) = &mut self.instances[slot].process.child().stdin {
            // If it has died, `check_processes` says so.
            let _ = writeln!(orders, "{order}");
        }
    }

    /// Kills an instance and starts another in its place, which does not write yet.
    fn replace_instance(&mut self, slot: usize) {
        let Instance { actor, process } = self.instances.remove(slot);
        drop(process);
        self.recorder.publish(What::Killed(actor));
        if let Some(link) = self.links.get(slot) {
            // What the dead instance had sent into a cut link dies with it.
            link.close_connections();
            link.heal();
        }
        let successor = self.spawn_instance(slot);
        self.instances.insert(slot, successor);
    }

    fn replace_follower(&mut self, index: usize) {
        self.followers.remove(index);
        let successor = self.spawn_follower();
        self.followers.push(successor);
    }

    fn spawn_instance(&mut self, slot: usize) -> Instance {
        self.last_actor += 1;
        let actor = self.last_actor;
        let stream = self.streams.open(actor);
        let mut process = self.spawn("instance", actor, self.links.get(slot));
        stream.read_from(process.child().stdout.take().expect("its output is piped"));
        Instance { actor, process }
    }

    fn spawn_follower(&self) -> Process {
        self.spawn("follower", COORDINATOR, None)
    }

    fn spawn(&self, role: &str, actor: Actor, link: Option<&Proxy>) -> Process {
        let url = match &self.servers {
            Servers::Standalone(redis) => redis.url(),
            Servers::Sentinel(group) => group.url(),
            Servers::Cluster(cluster) => cluster.url(),
        };
        let assignment = Assignment {
            plan: self.plan.clone(),
            actor,
            redis_url: link.map_or(url.clone(), |link| link.reroute(&url)),
            database_url: self.postgres.url(),
            replica_url: self.replica.as_ref().map(|replica| replica.url()),
        };
        let assignment = serde_json::to_string(&assignment).expect("an assignment can be encoded");
        let mut command = Command::new(std::env::current_exe().expect("the checker has a path"));
        command
            .args([role, &assignment])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Process::spawn(&mut command)
    }
}
