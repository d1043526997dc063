//! Moves the namespace's Cluster slot to another shard, key by key, under a running replica.

use crate::support::{
    in_process_cluster::build_acquire_request,
    process_cluster::{build_budget_policy, wait_until_synchronized},
    redis::Redis,
    server_process::ServerProcess,
    topology::Cluster,
    wait::wait_until,
};

const META_KEY: &str = "{quotakeeper}:meta";

/// A slot that is being migrated as `redis-cli --cluster reshard` does it.
struct SlotMigration<'a> {
    slot: String,
    source: &'a Redis,
    target: &'a Redis,
}

impl<'a> SlotMigration<'a> {
    fn begin(source: &'a Redis, target: &'a Redis) -> Self {
        let slot = source.query::<u16>(&["CLUSTER", "KEYSLOT", META_KEY]).to_string();
        target.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &get_node_id(source)]);
        source.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &get_node_id(target)]);
        Self { slot, source, target }
    }

    fn list_keys(&self, node: &Redis) -> Vec<String> {
        let mut keys: Vec<String> = node.query(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "1000"]);
        keys.sort();
        keys
    }

    /// Fails with `BUSYKEY` if a script has created `key` on the target.
    fn move_key(&self, key: &str) {
        let port = self.target.port.to_string();
        self.source.query::<()>(&["MIGRATE", "127.0.0.1", &port, key, "0", "60000"]);
    }

    /// Returns each node's number of writes since it started.
    fn count_writes(&self) -> [u64; 2] {
        [self.source, self.target].map(|node| {
            let info: redis::InfoDict = node.query(&["INFO", "persistence"]);
            info.get("rdb_changes_since_last_save").unwrap()
        })
    }

    /// Returns how many times the source has received a function call, whether or not it ran.
    fn count_script_requests(&self) -> u64 {
        let info: String = self.source.query(&["INFO", "commandstats"]);
        let lines = info.lines().filter(|line| line.starts_with("cmdstat_fcall"));
        let fields = lines.flat_map(|line| line.split([':', ',']));
        let counts = fields.filter_map(|field| {
            field.strip_prefix("calls=").or_else(|| field.strip_prefix("rejected_calls="))
        });
        counts.map(|count| count.parse::<u64>().unwrap()).sum()
    }

    fn finish(self) {
        for node in [self.target, self.source] {
            node.query::<()>(&[
                "CLUSTER",
                "SETSLOT",
                &self.slot,
                "NODE",
                &get_node_id(self.target),
            ]);
        }
    }
}

fn get_node_id(node: &Redis) -> String {
    node.query(&["CLUSTER", "MYID"])
}

/// Makes one call, and asserts that it is granted with the expected `degraded` flag.
async fn assert_grants(replica: &ServerProcess, is_degraded: bool) {
    let response = replica.acquire(build_acquire_request("p")).await;
    assert_eq!((response.granted, response.degraded), (true, is_degraded), "{response:?}");
}

#[tokio::test]
async fn slot_migration_is_a_short_outage_without_writes() {
    let cluster = Cluster::start();
    let (policy, settings) = (build_budget_policy(1000), cluster.build_settings());
    let replicas =
        [ServerProcess::start(&format!("{policy}\n[redis]\ntimeout = '10s'\n{settings}"))];
    wait_until_synchronized(&replicas).await;
    let (replica, mut call_count) = (&replicas[0], 1);
    assert_grants(replica, false).await;

    // Scripts are routed by the `meta` key, so they reach the source until that key has moved.
    let [first, second] = [0, 1].map(|offset| &cluster.nodes[(cluster.shard[0] + offset) % 3]);
    for (source, target, moves_meta_first) in [(first, second, false), (second, first, true)] {
        let migration = SlotMigration::begin(source, target);
        let mut keys = migration.list_keys(source);
        keys.sort_by_key(|key| (key == META_KEY) != moves_meta_first);
        for key in &keys {
            migration.move_key(key);
            let (write_counts, request_count) =
                (migration.count_writes(), migration.count_script_requests());
            assert_grants(replica, true).await;
            call_count += 1;
            // Each connection first probes for two functions, and a request is sent up to twice.
            wait_until("the replica retries its heartbeat", async || {
                migration.count_script_requests() > request_count + 4
            })
            .await;
            assert_eq!(migration.count_writes(), write_counts, "after moving {key}");
        }
        keys.sort();
        assert_eq!([source, target].map(|node| migration.list_keys(node)), [vec![], keys]);
        let status = replica.get_store_status().await;
        assert_eq!(status.state, "outage");
        assert!(status.detail.contains("slot is being migrated"), "{status:?}");

        migration.finish();
        wait_until_synchronized(&replicas).await;
        assert_grants(replica, false).await;
        call_count += 1;
        let total = replica.get_total().await;
        assert_eq!((total.calls, total.cost_micros), (call_count, call_count * 10_000));
        assert_eq!(replica.get_store_status().await.last_loss, None);
    }
    assert!(!replica.read_log().contains("lost data"), "{}", replica.read_log());
}
