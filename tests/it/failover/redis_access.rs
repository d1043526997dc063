//! Passwords that rotate, private CAs, client certificates, and the errors of managed services.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use quotakeeper::config::Config;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::support::{
    in_process_cluster::build_acquire_request,
    process_cluster::build_budget_policy,
    redis::{Redis, reserve_port},
    server_process::{ServerProcess, build_serve_command},
    wait::{WAIT_TIMEOUT, wait_until},
};

fn write_config(directory: &Path, settings: &str) {
    let config = format!("{}[redis]\ntimeout = '10s'\n{settings}", build_budget_policy(1000));
    fs::write(directory.join("quotakeeper.toml"), config).unwrap();
}

/// Starts a replica, and returns its log once that contains `expected_error`. The replica exits,
/// unless its first connection times out on a busy machine.
fn wait_for_error(directory: &Path, settings: &str, expected_error: &str) -> String {
    write_config(directory, settings);
    let log = fs::File::create(directory.join("log")).unwrap();
    let mut serve = build_serve_command(directory);
    let mut child = serve.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let read_log = || fs::read_to_string(directory.join("log")).unwrap();
    while child.try_wait().unwrap().is_none()
        && !read_log().contains(expected_error)
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let log = read_log();
    assert!(log.contains(expected_error), "{settings}\n{log}");
    log
}

/// Waits for a grant from Redis. No call may fail before that.
async fn wait_for_online_grant(replica: &ServerProcess) {
    wait_until("a grant from Redis", async || {
        let response = replica.acquire(build_acquire_request("p")).await;
        response.granted && !response.degraded
    })
    .await;
}

/// Gives the user `qk` the documented ACL, `rules`, and only `password`.
fn set_user(server: &Redis, password: &str, rules: &[&str]) {
    let password = format!(">{password}");
    let acl = ["~{quotakeeper}:*", "+@all", "-@dangerous"];
    server.query::<()>(
        &[&["ACL", "SETUSER", "qk", "on", "resetpass", &password][..], &acl, rules].concat(),
    );
}

fn disconnect_user(server: &Redis) {
    server.query::<()>(&["CLIENT", "KILL", "USER", "qk"]);
}

fn start_sentinel(arguments: &[&str], primary_port: u16) -> Redis {
    let mut sentinel = Redis::stopped(&[&["--sentinel"], arguments].concat());
    // Sentinel must not consider the primary to be down on a busy machine.
    let config = format!(
        "sentinel monitor main 127.0.0.1 {primary_port} 1\nsentinel down-after-milliseconds main 600000\n"
    );
    fs::write(sentinel.directory.path().join("redis.conf"), config).unwrap();
    sentinel.restart();
    sentinel
}

/// Writes `ca.pem`, and `NAME.pem` and `NAME.key` for the names `server` and `client`.
fn write_certificates(directory: &Path) {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, "test CA");
    let ca = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    fs::write(directory.join("ca.pem"), ca.pem()).unwrap();
    for name in ["server", "client"] {
        let (key, parameters) =
            (KeyPair::generate().unwrap(), CertificateParams::new(["127.0.0.1".to_owned()]));
        let certificate = parameters.unwrap().signed_by(&key, &ca).unwrap();
        fs::write(directory.join(format!("{name}.pem")), certificate.pem()).unwrap();
        fs::write(directory.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

#[tokio::test]
async fn passwords_rotate_in_each_topology_with_the_documented_acl() {
    let (standalone, primary) = (Redis::start(), Redis::start());
    let sentinel = start_sentinel(&[], primary.port);
    let node =
        Redis::start_with(&["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"]);
    node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    let sentinel_settings = format!(
        "sentinel = {{ urls = ['{}'], master = 'main', username = 'qk', password_file = 'sentinel' }}",
        sentinel.url()
    );
    for (servers, settings) in [
        (&[&standalone][..], format!("url = 'valkey://127.0.0.1:{}'", standalone.port)),
        (&[&primary, &sentinel], sentinel_settings),
        (&[&node], format!("cluster = ['{}']", node.url())),
    ] {
        let set_password = |password| {
            set_user(servers[0], password, &[]);
            servers[1..]
                .iter()
                .for_each(|sentinel| set_user(sentinel, password, &["-@all", "+sentinel|masters"]));
        };
        let directory = TempDir::new().unwrap();
        let [file, sentinel_file] =
            ["password", "sentinel"].map(|name| directory.path().join(name));
        let write_files = |text| [&file, &sentinel_file].map(|path| fs::write(path, text).unwrap());
        write_files("first-password\n");
        set_password("first-password");
        write_config(
            directory.path(),
            &format!("{settings}\nusername = 'qk'\npassword_file = 'password'"),
        );
        let replica = ServerProcess::start_in(directory, &[]);
        replica.wait_for_store_state("ok").await;

        // The first call opens a connection, although the pool has the first password.
        write_files("second-password\n");
        set_password("second-password");
        wait_for_online_grant(&replica).await;
        // Redis rejects the third password, so the last accepted one is used.
        for text in ["second-password\n", "third-pass"] {
            fs::write(&file, text).unwrap();
            servers.iter().copied().for_each(disconnect_user);
            wait_for_online_grant(&replica).await;
        }
        let log = replica.read_log();
        assert!(!log.contains("second-pass") && !log.contains("need a restart"), "{log}");
    }
}

#[tokio::test]
async fn rotated_password_is_used_after_its_file_is_emptied() {
    let (redis, directory) = (Redis::start(), TempDir::new().unwrap());
    let file = directory.path().join("password");
    fs::write(&file, "first-password\n").unwrap();
    set_user(&redis, "first-password", &[]);
    let settings = format!("url = '{}'\nusername = 'qk'\npassword_file = 'password'", redis.url());
    write_config(directory.path(), &settings);
    let replica = ServerProcess::start_in(directory, &[]);
    wait_for_online_grant(&replica).await;

    redis.query::<()>(&["ACL", "SETUSER", "qk", ">second-password"]);
    let staged_file = file.with_extension("new");
    fs::write(&staged_file, "second-password\n").unwrap();
    fs::rename(staged_file, &file).unwrap();
    replica.wait_for_log("reloaded");
    redis.query::<()>(&["ACL", "SETUSER", "qk", "<first-password"]);
    fs::write(&file, "").unwrap();
    disconnect_user(&redis);
    wait_for_online_grant(&replica).await;
}

#[tokio::test]
async fn private_ca_and_client_certificate_apply_in_each_topology() {
    let (certificates, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    [&certificates, &other].map(TempDir::path).into_iter().for_each(write_certificates);
    let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"]
        .map(|name| certificates.path().join(name).display().to_string());
    let ports = [(); 3].map(|()| reserve_port());
    let [primary_port, sentinel_port, node_port] = ports.map(|port| port.to_string());
    let build_arguments = |port, extra: &[&'static str]| {
        let tls = ["--tls-ca-cert-file", &ca, "--tls-cert-file", &cert, "--tls-key-file", &key];
        [&tls[..], &["--tls-port", port], extra].concat()
    };
    let _primary = Redis::start_with(&build_arguments(&primary_port, &[]));
    let _sentinel =
        start_sentinel(&build_arguments(&sentinel_port, &["--tls-replication", "yes"]), ports[0]);
    let clustered =
        ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1"];
    let node = Redis::start_with(&build_arguments(&node_port, &clustered));
    node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    let format_identity = |directory: &Path| {
        format!(
            "cert = {:?}\nkey = {:?}",
            directory.join("client.pem"),
            directory.join("client.key")
        )
    };
    for topology in [
        format!("url = 'valkeys://127.0.0.1:{primary_port}'"),
        format!(
            "namespace = 'other'\nsentinel = {{ urls = ['rediss://127.0.0.1:{sentinel_port}'], master = 'main', tls = true }}"
        ),
        format!("cluster = ['rediss://127.0.0.1:{node_port}']"),
    ] {
        let (directory, settings) = (TempDir::new().unwrap(), format!("{topology}\nca = '{ca}'\n"));
        for (settings, expected) in [
            (topology, "check its certificate and `redis.ca`"),
            (settings.clone(), "requires a client certificate; set `redis.cert` and `redis.key`"),
            (settings.clone() + &format_identity(other.path()), "rejected the client certificate"),
        ] {
            wait_for_error(directory.path(), &settings, expected);
        }
        write_config(directory.path(), &(settings + &format_identity(certificates.path())));
        // A reload keeps the contents of these files, as it does a password.
        let path = directory.path().join("quotakeeper.toml");
        let watched_files = Config::load(&path).unwrap().list_files(&path);
        for name in ["ca.pem", "client.pem", "client.key"] {
            assert!(watched_files.contains(&certificates.path().join(name)), "{watched_files:?}");
        }
        let replica = ServerProcess::start_in(directory, &[]);
        replica.wait_for_store_state("ok").await;
        wait_for_online_grant(&replica).await;
    }
}

#[test]
fn refused_command_is_named_without_its_arguments() {
    let directory = TempDir::new().unwrap();
    for (arguments, expected) in [
        (&["--rename-command", "TIME", ""][..], "`TIME`"),
        (&["--user", "default", "on", ">hunter2", "~*", "+@all", "-time"], "`TIME`"),
        (&["--rename-command", "AUTH", ""], "password"),
    ] {
        let redis = Redis::start_with(arguments);
        let login = if arguments[1] == "TIME" { "" } else { ":hunter2@" };
        let settings = format!("url = 'redis://{login}127.0.0.1:{}'", redis.port);
        let log = wait_for_error(directory.path(), &settings, expected);
        assert!(!log.contains("hunter2"), "{log}");
    }
}

/// Redis returns each error from a function that replaces Quotakeeper's.
#[tokio::test]
async fn plan_limits_are_an_outage_and_undeclared_keys_are_an_error() {
    let (redis, directory) = (Redis::start(), TempDir::new().unwrap());
    write_config(directory.path(), &format!("url = '{}'", redis.url()));
    let replica = ServerProcess::start_in(directory, &[]);
    wait_for_online_grant(&replica).await;
    let listing = format!("{:?}", redis.query::<redis::Value>(&["FUNCTION", "LIST"]));
    let mut words = listing.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let name = words.find(|word| word.starts_with("quotakeeper_decide_")).unwrap();
    let fail_with = |message: &str| {
        let function = format!("function() return redis.error_reply('ERR {message}') end");
        let library = format!("#!lua name={name}\nredis.register_function('{name}', {function})");
        redis.query::<()>(&["FUNCTION", "LOAD", "REPLACE", &library]);
    };

    fail_with("script tried accessing undeclared key, key: k");
    let error = replica.quota_client().acquire_token(build_acquire_request("p")).await.unwrap_err();
    assert!(error.message().contains("as Dragonfly does"), "{error}");
    for message in [
        "max requests limit exceeded",
        "max concurrent connections exceeded",
        "DB capacity quota exceeded",
    ] {
        fail_with(message);
        let response = replica.acquire(build_acquire_request("p")).await;
        assert!(response.granted && response.degraded, "{message}");
        redis.query::<()>(&["FUNCTION", "FLUSH"]);
        wait_for_online_grant(&replica).await;
    }
}
