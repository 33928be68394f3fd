//! Child processes that cannot outlive the test.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// Leads the child's process group, and ends the group when its standard input closes, which
/// the kernel does however the test dies.
const WATCHDOG: &str =
    r#"trap '' HUP QUIT; echo; read _; kill -s CONT 0; kill -s "$1" 0; sleep 7; kill -s KILL 0"#;

/// A child process that is killed when this is dropped or the test process dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    watchdog: Child,
    fatal: Signal,
}

impl Process {
    /// Starts `command` in a process group of its own.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_ended_by(command, Signal::SIGKILL)
    }

    /// For a program that needs `fatal` (QUIT or KILL) in order to take its children with it.
    pub(crate) fn spawn_ended_by(command: &mut Command, fatal: Signal) -> Self {
        let name = fatal.as_str().trim_start_matches("SIG");
        let watchdog = spawn_shell(WATCHDOG, name.as_ref());
        let child = command
            .process_group(pid_of(&watchdog).as_raw())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        Self {
            child,
            watchdog,
            fatal,
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The child itself, for its pipes.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// How the process ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the process is our child")
    }

    /// Stops the process where it is, with its connections open.
    pub fn freeze(&mut self) {
        self.signal(Signal::SIGSTOP);
    }

    /// Lets a frozen process go on.
    pub fn thaw(&mut self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sends `signal`, unless the process has ended.
    pub fn signal(&mut self, signal: Signal) {
        // Until it is reaped, the id cannot have passed to another process.
        if self.exit_status().is_none() {
            let _ = kill(pid_of(&self.child), signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.fatal);
        self.thaw();
        let _ = self.child.wait();
        let _ = killpg(pid_of(&self.watchdog), Signal::SIGKILL);
        let _ = self.watchdog.wait();
    }
}

/// Runs `script` out of reach of signals meant for the test, and waits for its first line.
pub(super) fn spawn_shell(script: &str, argument: &std::ffi::OsStr) -> Child {
    let mut shell = Command::new("sh")
        .args(["-c", script, "sh"])
        .arg(argument)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("sh starts");
    let mut ready = shell.stdout.take().expect("stdout is piped");
    std::io::Read::read_exact(&mut ready, &mut [0]).expect("sh runs the script");
    shell
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}
