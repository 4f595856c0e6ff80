//! Tuning results in order of age, bounded in bytes.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::Key;

/// The most a table holds, counted as stored text: some 30,000 results.
pub(super) const LIMIT_BYTES: usize = 8 << 20;

/// One result as it is stored. An unknown field is refused, since writing the file back would lose it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Record {
    pub problem: String,
    pub device: String,
    pub library: String,
    pub choice: String,
    pub microseconds: f32,
    /// The level of the search that found it.
    pub level: u32,
}

impl Record {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("text and numbers always serialise")
    }

    fn key(&self) -> Key {
        Key { problem: self.problem.clone(), device: self.device.clone(), library: self.library.clone() }
    }
}

#[derive(Debug, Default)]
pub(super) struct Table {
    /// Each record with its stored size, by the order of insertion.
    records: BTreeMap<u64, (Record, usize)>,
    positions: HashMap<Key, u64>,
    bytes: usize,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn get(&self, key: &Key) -> Option<&Record> {
        self.records.get(self.positions.get(key)?).map(|(record, _)| record)
    }

    /// Oldest first.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values().map(|(record, _)| record)
    }

    /// Replaces the record with the same key, and drops the oldest ones if the table is then too large.
    pub fn insert(&mut self, record: Record) {
        let bytes = record.to_json().len();
        if bytes > LIMIT_BYTES {
            return;
        }
        let position = self.records.last_key_value().map_or(0, |(last, _)| last + 1);
        if let Some((_, freed)) =
            self.positions.insert(record.key(), position).and_then(|old| self.records.remove(&old))
        {
            self.bytes -= freed;
        }
        self.records.insert(position, (record, bytes));
        self.bytes += bytes;
        while self.bytes > LIMIT_BYTES
            && let Some((_, (oldest, freed))) = self.records.pop_first()
        {
            self.positions.remove(&oldest.key());
            self.bytes -= freed;
        }
    }

    pub fn extend(&mut self, newer: &Self) {
        newer.records().for_each(|record| self.insert(record.clone()));
    }
}
