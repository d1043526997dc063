//! The encoded tables of a batch, to which its operations refer by an index that counts from 1.

use foldhash::HashMap;
use rmp::encode::{write_array_len, write_str_len};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use crate::domain::IdempotencyKey;

const INFALLIBLE: &str = "encoding plain data into a Vec cannot fail";

/// Encodes `value` as MessagePack, with structs as maps.
pub fn encode_msgpack(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect(INFALLIBLE)
}

pub fn append_msgpack(output: &mut Vec<u8>, value: &impl Serialize) {
    rmp_serde::encode::write_named(output, value).expect(INFALLIBLE);
}

/// A MessagePack array whose items are encoded as they are added.
#[derive(Default)]
pub struct EncodedArray {
    bytes: Vec<u8>,
    len: u32,
}

impl EncodedArray {
    pub fn push(&mut self, item: &impl Serialize) {
        append_msgpack(&mut self.bytes, item);
        self.len += 1;
    }

    /// Encodes `bytes` as a string, because Redis 7.0 cannot decode the binary type.
    fn push_bytes(&mut self, bytes: &[u8]) {
        write_str_len(&mut self.bytes, bytes.len() as u32).expect(INFALLIBLE);
        self.bytes.extend_from_slice(bytes);
        self.len += 1;
    }

    pub fn write_to(&self, output: &mut Vec<u8>) {
        write_array_len(output, self.len).expect(INFALLIBLE);
        output.extend_from_slice(&self.bytes);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.len = 0;
    }
}

/// Holds each id once, so that the script recognizes a repeated id by its index.
#[derive(Default)]
pub struct IdTable {
    pub array: EncodedArray,
    indexes: HashMap<IdempotencyKey, u32>,
}

impl IdTable {
    pub fn intern_id(&mut self, id: IdempotencyKey) -> u32 {
        *self.indexes.entry(id).or_insert_with(|| {
            self.array.push_bytes(id.as_bytes());
            self.array.len
        })
    }

    pub fn clear(&mut self) {
        self.array.clear();
        self.indexes.clear();
    }
}

/// An encoded policy snapshot, and its index in the last batch that used it.
pub struct EncodedSnapshot {
    bytes: Vec<u8>,
    digest: [u8; 16],
    batch_number: Option<u64>,
    index: u32,
}

impl EncodedSnapshot {
    pub fn new(snapshot: &impl Serialize) -> Self {
        let bytes = encode_msgpack(snapshot);
        Self { digest: xxh3_128(&bytes).to_le_bytes(), bytes, batch_number: None, index: 0 }
    }
}

/// The snapshots of a batch, as `lua/runtime/policy_cache.lua` reads them.
#[derive(Default)]
pub struct SnapshotTable {
    /// Alternates the digest and the length of each snapshot.
    pub directory: EncodedArray,
    pub bytes: Vec<u8>,
    batch_number: u64,
}

impl SnapshotTable {
    pub fn intern_snapshot(&mut self, snapshot: &mut EncodedSnapshot) -> u32 {
        if snapshot.batch_number.replace(self.batch_number) != Some(self.batch_number) {
            self.directory.push_bytes(&snapshot.digest);
            self.directory.push(&snapshot.bytes.len());
            self.bytes.extend_from_slice(&snapshot.bytes);
            snapshot.index = self.directory.len / 2;
        }
        snapshot.index
    }

    pub fn clear(&mut self) {
        self.directory.clear();
        self.bytes.clear();
        self.batch_number += 1;
    }
}
