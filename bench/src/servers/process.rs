//! Starts a server process, reads its CPU time and memory, and kills it on drop. Linux only.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::{time::clock_getcpuclockid, unistd::Pid};
use tempfile::TempDir;
use tokio::{net::TcpStream, time::sleep};

pub struct Process {
    child: Child,
    pub address: SocketAddr,
    directory: TempDir,
}

impl Process {
    /// Starts `program` on a free address, which `configure` must pass to it.
    pub async fn start(
        program: impl AsRef<Path>,
        configure: impl FnOnce(&mut Command, SocketAddr),
    ) -> Result<Self> {
        let ([address], mut command) = (find_free_addresses()?, Command::new(program.as_ref()));
        configure(&mut command, address);
        Self::start_in(&mut command, address, create_run_directory()?).await
    }

    /// Runs `command` in `directory`, and waits until it listens on `address`.
    pub async fn start_in(
        command: &mut Command,
        address: SocketAddr,
        directory: TempDir,
    ) -> Result<Self> {
        let log = File::create(directory.path().join("output"))?;
        command.current_dir(&directory).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let program = command.get_program().to_owned();
        let child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
        let mut process = Self { child, address, directory };
        let deadline = Instant::now() + Duration::from_secs(30);
        while TcpStream::connect(address).await.is_err() {
            if process.child.try_wait()?.is_some() || Instant::now() > deadline {
                let output = fs::read_to_string(process.directory.path().join("output"))?;
                bail!("{program:?} did not start: {output}");
            }
            sleep(Duration::from_millis(5)).await;
        }
        Ok(process)
    }

    pub fn send_signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.get_pid(), signal)?)
    }

    /// Returns the user and system time of all its threads and child processes.
    pub fn read_cpu_time(&self) -> Result<Duration> {
        let read_clock = |pid| Ok(Duration::from(clock_getcpuclockid(pid)?.now()?));
        self.list_pids().into_iter().map(read_clock).sum()
    }

    pub fn read_resident_mb(&self) -> Result<f64> {
        self.read_status_mb("VmRSS:")
    }

    pub fn read_peak_mb(&self) -> Result<f64> {
        self.read_status_mb("VmHWM:")
    }

    fn read_status_mb(&self, field: &str) -> Result<f64> {
        let mut kib = 0.0;
        for pid in self.list_pids() {
            kib += parse_field(&fs::read_to_string(format!("/proc/{pid}/status"))?, field)?;
        }
        Ok(kib * 1024.0 / 1e6)
    }

    fn get_pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Returns the id of the process, and those of its children, which only nginx has.
    fn list_pids(&self) -> Vec<Pid> {
        let pid = self.get_pid();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.unwrap_or_default();
        let children = children.split_whitespace().flat_map(str::parse).map(Pid::from_raw);
        [pid].into_iter().chain(children).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // After the child is reaped, another process may reuse its id.
        if let Ok(None) = self.child.try_wait() {
            for pid in self.list_pids() {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let _ = self.child.wait();
        }
    }
}

/// Parses the number after `field` in the line that starts with it.
pub fn parse_field(text: &str, field: &str) -> Result<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.with_context(|| format!("no value for `{field}`"))?.parse()?)
}

/// Returns distinct loopback addresses whose ports are free.
pub fn find_free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let mut addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); N];
    let mut listeners = vec![];
    for address in &mut addresses {
        let listener = TcpListener::bind(*address)?;
        *address = listener.local_addr()?;
        listeners.push(listener);
    }
    Ok(addresses)
}

/// Creates a temporary directory on the repository's disk, because /tmp is often in memory.
pub fn create_run_directory() -> Result<TempDir> {
    Ok(TempDir::with_prefix_in("run-", resolve_repository_path("bench/target"))?)
}

pub fn resolve_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}
