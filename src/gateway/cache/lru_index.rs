//! The sizes of the entries on disk, ordered from least to most recently used.

use std::{cmp::Reverse, fs, path::Path, sync::Arc, time::SystemTime};

use hashlink::LinkedHashMap;

use super::{CacheKey, Digest};

/// A file occupies whole blocks, which dominates the disk usage of small entries.
const BLOCK_BYTES: u64 = 4096;

pub struct LruIndex {
    sizes: LinkedHashMap<CacheKey, u64>,
    total_size: u64,
    max_size: u64,
}

impl LruIndex {
    pub fn new(max_size: u64) -> Self {
        Self { sizes: LinkedHashMap::new(), total_size: 0, max_size }
    }

    pub fn mark_used(&mut self, key: &CacheKey) {
        self.sizes.to_back(key);
    }

    pub fn insert(&mut self, key: CacheKey, size: u64) {
        let size = size.next_multiple_of(BLOCK_BYTES);
        self.total_size += size;
        self.total_size -= self.sizes.insert(key, size).unwrap_or(0);
    }

    pub fn insert_as_oldest(&mut self, key: CacheKey, size: u64) {
        if !self.sizes.contains_key(&key) {
            self.insert(key.clone(), size);
            self.sizes.to_front(&key);
        }
    }

    pub fn remove(&mut self, key: &CacheKey) {
        self.total_size -= self.sizes.remove(key).unwrap_or(0);
    }

    pub fn find_key_to_evict(&self) -> Option<CacheKey> {
        self.sizes.front().filter(|_| self.total_size > self.max_size).map(|(key, _)| key.clone())
    }
}

/// Lists the entries under `root`, newest first. Deletes partial files older than `started_at`.
pub fn scan_directory(root: &Path, started_at: SystemTime) -> Vec<(CacheKey, u64)> {
    let list = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let mut entries = Vec::new();
    for directory in list(root) {
        let provider: Arc<str> = directory.file_name().to_string_lossy().into();
        for file in list(&directory.path()).flat_map(|shard| list(&shard.path())) {
            let Ok(metadata) = file.metadata() else { continue };
            let (name, modified_at) = (file.file_name(), metadata.modified().unwrap_or(started_at));
            if let Ok(digest) = hex::FromHex::from_hex(name.as_encoded_bytes()).map(Digest) {
                let key = CacheKey { provider: provider.clone(), digest };
                entries.push((modified_at, key, metadata.len()));
            } else if name.as_encoded_bytes().contains(&b'#') && modified_at < started_at {
                // object_store writes to `NAME#1`, and renames the file when it is complete.
                let _ = fs::remove_file(file.path());
            }
        }
    }
    entries.sort_unstable_by_key(|(modified_at, ..)| Reverse(*modified_at));
    entries.into_iter().map(|(_, key, size)| (key, size)).collect()
}
