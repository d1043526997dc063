//! A self-contained grant, so that any replica can process its usage record.

use std::{iter::once, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Fingerprint, IdempotencyKey, Job, Micros, SkuPart, Units, Usage, check_name, denial::Denial,
};

/// Bounds decoded times and costs, so that they are exact in Lua.
const MAX_INTEGER: i64 = 1 << 52;
/// Each of these precedes an optional field of an encoded permit.
const JOB_TAG: u8 = 0;
const SKU_TAG: u8 = 1;
const PART_TAG: u8 = 2;
const POOL_TAG: u8 = 3;
const DAY_OFFSET_TAG: u8 = 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Permit<Name = String> {
    #[serde(rename = "at")]
    pub granted_at: DateTime<Utc>,
    pub provider: Name,
    pub consumer: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<Arc<Job>>,
    /// If the call has SKUs, this is the first, and `claims` are those of its part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sku: Option<Arc<SkuPart>>,
    /// The provider's pools at the time of the grant, which its record must correct.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<String>,
    /// The provider's date at the time of the grant, less the UTC date. If this is `None`, neither
    /// that date nor `pools` is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub day_offset: Option<i8>,
    #[serde(rename = "terms")]
    pub claims: PermitClaims,
    /// The reconciliation log has an entry for each of these.
    #[serde(skip)]
    pub extra_parts: Vec<(Arc<SkuPart>, PermitClaims)>,
}

/// The estimate that a grant charged, and how long a usage record can correct it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PermitClaims {
    pub id: IdempotencyKey,
    #[serde(rename = "units_milli")]
    pub units: Units,
    #[serde(rename = "cost_micros")]
    pub cost: Micros,
    /// The version of the price list from which `cost` was computed.
    #[serde(rename = "price")]
    pub price_version: u32,
    #[serde(rename = "keep_ms")]
    pub ttl_ms: u32,
    pub degraded: bool,
    /// `None` in a version-1 permit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<PermitSerial>,
}

/// With the UTC day of the grant, this identifies a permit, so that the store needs only one bit to
/// settle it at most once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PermitSerial {
    /// Zero if the replica had never reached Redis.
    #[serde(rename = "deployment")]
    pub deployment_id: u64,
    #[serde(rename = "writer")]
    pub writer_id: u64,
    pub sequence: u64,
    /// The fingerprint of the acquisition.
    pub fingerprint: Fingerprint,
    /// The acquisition had no request id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub anonymous: bool,
}

impl PermitSerial {
    /// Returns whether all numbers are exact in Lua.
    pub fn is_valid(&self) -> bool {
        self.sequence > 0
            && [self.deployment_id, self.writer_id, self.sequence].iter().all(|n| *n < 1 << 48)
    }
}

/// The result of an acquisition: a permit, or the denials that prevent one.
pub(crate) struct Acquisition {
    /// `None` if the call was denied.
    pub permit: Option<Permit>,
    /// The permit holds a concurrency slot or is a probe, so other calls wait for its record.
    pub record_promptly: bool,
    /// Why each provider other than the granted one was skipped.
    pub denials: Vec<Denial>,
    /// The call was decided without Redis.
    pub degraded: bool,
}

impl PermitClaims {
    /// Returns the idempotency key that marks a version-1 permit as settled.
    pub fn get_settlement_key(&self, granted_at: DateTime<Utc>) -> Option<IdempotencyKey> {
        let (scope, id) = (granted_at.timestamp_micros().to_le_bytes(), self.id.as_bytes());
        self.serial.is_none().then(|| IdempotencyKey::from_request_id("permit", &scope, id))
    }
}

impl<Name: AsRef<str>> Permit<Name> {
    /// Each namespace has its own `checksum_seed`, so it rejects the permits of other namespaces.
    pub fn encode(&self, checksum_seed: u64) -> String {
        let (claims, provider) = (&self.claims, self.provider.as_ref());
        let mut bytes = Vec::with_capacity(160);
        bytes.put_u8(if claims.serial.is_some() { 2 } else { 1 });
        bytes.put_slice(claims.id.as_bytes());
        bytes.put_i64(self.granted_at.timestamp_micros());
        bytes.put_i64(claims.units.0);
        bytes.put_i64(claims.cost.0);
        bytes.put_u32(claims.price_version);
        bytes.put_u32(claims.ttl_ms);
        bytes.put_u8(claims.degraded.into());
        if let Some(serial) = claims.serial {
            for number in [serial.deployment_id, serial.writer_id, serial.sequence] {
                bytes.put_uint(number, 6);
            }
            bytes.put_u32(serial.fingerprint.0);
            bytes.put_u8(serial.anonymous.into());
        }
        bytes.put_u8(provider.len() as u8);
        bytes.put_slice(provider.as_bytes());
        bytes.put_slice(self.consumer.as_ref().as_bytes());
        if let Some(job) = &self.job {
            bytes.put_u8(JOB_TAG);
            bytes.put_i64(job.budget.map_or(-1, |budget| budget.0));
            bytes.put_u8(job.name.len() as u8);
            bytes.put_slice(job.name.as_bytes());
        }
        if let Some(sku) = &self.sku {
            bytes.put_u8(SKU_TAG);
            encode_sku(&mut bytes, sku);
        }
        for (sku, claims) in &self.extra_parts {
            let serial = claims.serial.unwrap_or_default();
            bytes.put_u8(PART_TAG);
            encode_sku(&mut bytes, sku);
            bytes.put_i64(claims.units.0);
            bytes.put_i64(claims.cost.0);
            bytes.put_u32(claims.price_version);
            bytes.put_uint(serial.writer_id, 6);
            bytes.put_uint(serial.sequence, 6);
        }
        for pool in &self.pools {
            bytes.put_slice(&[POOL_TAG, pool.len() as u8]);
            bytes.put_slice(pool.as_bytes());
        }
        if let Some(offset) = self.day_offset.filter(|offset| *offset != 0) {
            bytes.put_slice(&[DAY_OFFSET_TAG, offset.cast_unsigned()]);
        }
        bytes.put_u64(xxh3_64_with_seed(&bytes, checksum_seed));
        URL_SAFE_NO_PAD.encode(bytes)
    }

    /// Returns the estimate.
    pub fn get_usage(&self) -> Usage {
        let Some(first) = &self.sku else { return Usage::from_units(self.claims.units) };
        let extra = self.extra_parts.iter().map(|(sku, claims)| (sku.name.clone(), claims.units));
        Usage::from_skus(once((first.name.clone(), self.claims.units)).chain(extra).collect())
    }

    /// Returns the cost of the estimate, over all SKUs.
    pub fn get_cost(&self) -> Micros {
        Micros(self.extra_parts.iter().fold(self.claims.cost.0, |sum, part| sum + part.1.cost.0))
    }

    /// Returns the time at which the permit's idempotency keys expire.
    pub fn get_expiry(&self) -> DateTime<Utc> {
        self.granted_at + TimeDelta::milliseconds(self.claims.ttl_ms.into())
    }
}

impl Permit {
    /// Returns `None` if `text` is malformed, or was encoded with another `checksum_seed`.
    pub fn decode(text: &str, checksum_seed: u64) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (mut rest, checksum) = bytes.split_last_chunk()?;
        if u64::from_be_bytes(*checksum) != xxh3_64_with_seed(rest, checksum_seed) {
            return None;
        }
        let format_version = rest.try_get_u8().ok()?;
        let id = IdempotencyKey::from_bytes(rest.split_off(..IdempotencyKey::LEN)?)?;
        let mut read_i64 = |max: i64| rest.try_get_i64().ok().filter(|n| (0..=max).contains(n));
        let granted_at = DateTime::from_timestamp_micros(read_i64(MAX_INTEGER)?)?;
        let claims = PermitClaims {
            id,
            units: Units(read_i64(Units::MAX_PER_CALL.0)?),
            cost: Micros(read_i64(MAX_INTEGER)?),
            price_version: rest.try_get_u32().ok()?,
            ttl_ms: rest.try_get_u32().ok()?,
            degraded: rest.try_get_u8().ok()? == 1,
            serial: match format_version {
                1 => None,
                2 => Some(decode_serial(&mut rest).ok().filter(PermitSerial::is_valid)?),
                _ => return None,
            },
        };
        let provider_len = rest.try_get_u8().ok()?.into();
        let parse_name = |bytes| str::from_utf8(bytes).ok().filter(|name| check_name(name).is_ok());
        let provider = parse_name(rest.split_off(..provider_len)?)?.to_owned();
        // No name has a control character, and each optional field begins with one.
        let consumer_len = rest.iter().position(u8::is_ascii_control).unwrap_or(rest.len());
        let consumer = parse_name(rest.split_off(..consumer_len)?)?.to_owned();
        let (job, sku, pools, extra_parts) = Default::default();
        let day_offset = claims.serial.map(|_| 0);
        let mut permit = Self {
            granted_at,
            provider,
            consumer,
            job,
            sku,
            pools,
            day_offset,
            claims,
            extra_parts,
        };
        loop {
            match rest.split_off_first() {
                Some(&JOB_TAG) => permit.job = Some(Arc::new(decode_job(&mut rest)?)),
                Some(&SKU_TAG) => permit.sku = Some(decode_sku(&mut rest)?),
                Some(&PART_TAG) => permit.extra_parts.push(decode_part(&mut rest, claims)?),
                Some(&POOL_TAG) => {
                    let name_len = rest.try_get_u8().ok()?.into();
                    permit.pools.push(parse_name(rest.split_off(..name_len)?)?.to_owned());
                }
                Some(&DAY_OFFSET_TAG) => permit.day_offset = Some(rest.try_get_i8().ok()?.signum()),
                _ => return Some(permit),
            }
        }
    }

    /// Returns one permit for each part.
    pub fn into_parts(mut self) -> Vec<Self> {
        let extra_parts = std::mem::take(&mut self.extra_parts).into_iter();
        let extra =
            extra_parts.map(|(sku, claims)| Self { sku: Some(sku), claims, ..self.clone() });
        let mut parts: Vec<_> = extra.collect();
        parts.insert(0, self);
        parts
    }
}

impl<Name> Permit<Name> {
    pub fn with_names(self, provider: String, consumer: String) -> Permit {
        let Self { granted_at, job, sku, pools, day_offset, claims, extra_parts, .. } = self;
        Permit { granted_at, provider, consumer, job, sku, pools, day_offset, claims, extra_parts }
    }
}

impl Permit<&str> {
    pub fn into_owned(self) -> Permit {
        let (provider, consumer) = (self.provider.to_owned(), self.consumer.to_owned());
        self.with_names(provider, consumer)
    }
}

fn encode_sku(bytes: &mut Vec<u8>, sku: &SkuPart) {
    bytes.put_slice(&[sku.index, sku.name.len() as u8]);
    bytes.put_slice(sku.name.as_bytes());
}

fn decode_sku(bytes: &mut &[u8]) -> Option<Arc<SkuPart>> {
    let (index, name_len) = (bytes.try_get_u8().ok()?, bytes.try_get_u8().ok()?.into());
    let name = str::from_utf8(bytes.split_off(..name_len)?).ok()?.to_owned();
    Some(SkuPart { name, index }).filter(SkuPart::is_valid).map(Arc::new)
}

/// An extra part shares its other claims with the `first`.
fn decode_part(bytes: &mut &[u8], first: PermitClaims) -> Option<(Arc<SkuPart>, PermitClaims)> {
    let sku = decode_sku(bytes)?;
    let mut read_i64 = |max: i64| bytes.try_get_i64().ok().filter(|n| (0..=max).contains(n));
    let (units, cost) = (Units(read_i64(Units::MAX_PER_CALL.0)?), Micros(read_i64(MAX_INTEGER)?));
    let price_version = bytes.try_get_u32().ok()?;
    let (writer_id, sequence) = (bytes.try_get_uint(6).ok()?, bytes.try_get_uint(6).ok()?);
    let serial = Some(PermitSerial { writer_id, sequence, ..first.serial? });
    let (id, serial) =
        (first.id.derive_part(sku.index), Some(serial.filter(PermitSerial::is_valid)?));
    Some((sku, PermitClaims { id, units, cost, price_version, serial, ..first }))
}

fn decode_job(bytes: &mut &[u8]) -> Option<Job> {
    let budget = Some(Micros(bytes.try_get_i64().ok()?)).filter(|budget| budget.0 != -1);
    let name_len = bytes.try_get_u8().ok()?.into();
    let name = str::from_utf8(bytes.split_off(..name_len)?).ok()?.to_owned();
    Some(Job { name, budget }).filter(Job::is_valid)
}

fn decode_serial(bytes: &mut &[u8]) -> Result<PermitSerial, bytes::TryGetError> {
    Ok(PermitSerial {
        deployment_id: bytes.try_get_uint(6)?,
        writer_id: bytes.try_get_uint(6)?,
        sequence: bytes.try_get_uint(6)?,
        fingerprint: Fingerprint(bytes.try_get_u32()?),
        anonymous: bytes.try_get_u8()? == 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENCODED: &str = "AWFiY2RlZmdoaWprbG1uAAZlFyiaYkAAAAAAAAAF3AAAAAAAAB1MAAAATQAJJ8ABBmdvb2dsZW5pZ2h0bHlCCPSV0vc5Tw";

    fn build_permit() -> Permit {
        Permit {
            granted_at: DateTime::from_timestamp_micros(1_800_000_000_123_456).unwrap(),
            provider: "google".into(),
            consumer: "nightly".into(),
            job: None,
            sku: None,
            pools: Vec::new(),
            day_offset: None,
            extra_parts: Vec::new(),
            claims: PermitClaims {
                id: IdempotencyKey::from_bytes(b"abcdefghijklmn").unwrap(),
                units: Units(1500),
                cost: Micros(7500),
                price_version: 77,
                ttl_ms: 600_000,
                degraded: true,
                serial: None,
            },
        }
    }

    #[test]
    fn encoding_matches_released_format() {
        let permit = build_permit();
        assert_eq!(permit.encode(42), ENCODED);
        let settlement_key = permit.claims.get_settlement_key(permit.granted_at).unwrap();
        assert_eq!(settlement_key.as_str(), "r-MjmFrmLRURvd");
        assert_eq!(Permit::decode(ENCODED, 42), Some(permit));
    }

    #[test]
    fn serial_survives_a_round_trip_unless_its_sequence_is_zero() {
        for sequence in [0, 1, (1 << 48) - 1] {
            let mut permit = build_permit();
            let (fingerprint, anonymous) = (Fingerprint(9), true);
            permit.day_offset = Some(0);
            permit.claims.serial = Some(PermitSerial {
                deployment_id: 7,
                writer_id: 1 << 47,
                sequence,
                fingerprint,
                anonymous,
            });
            assert_eq!(Permit::decode(&permit.encode(42), 42), (sequence > 0).then_some(permit));
        }
    }

    #[test]
    fn job_survives_a_round_trip_unless_it_is_invalid() {
        for (name, budget, is_valid) in
            [("é/1:2", None, true), ("a", Some(0), true), ("a", Some(-2), false), ("", None, false)]
        {
            let job = Job { name: name.into(), budget: budget.map(Micros) };
            let permit = Permit { job: Some(job.into()), ..build_permit() };
            assert_eq!(Permit::decode(&permit.encode(42), 42), is_valid.then_some(permit));
        }
    }

    #[test]
    fn parts_survive_a_round_trip_and_add_up() {
        let mut permit = build_permit();
        let serial = PermitSerial { writer_id: 5, sequence: 8, ..PermitSerial::default() };
        let build_sku = |name: &str, index| Arc::new(SkuPart { name: name.into(), index });
        (permit.sku, permit.claims.serial) = (Some(build_sku("input", 0)), Some(serial));
        let (id, serial) =
            (permit.claims.id.derive_part(1), PermitSerial { sequence: 9, ..serial });
        let claims = PermitClaims { id, units: Units(7), serial: Some(serial), ..permit.claims };
        permit.extra_parts.push((build_sku("output", 1), claims));
        permit.pools = vec!["paid".into(), "shared-key".into()];
        permit.day_offset = Some(-1);
        assert_eq!(Permit::decode(&permit.encode(42), 42).as_ref(), Some(&permit));
        assert_eq!((permit.get_usage().units, permit.get_cost()), (Units(1507), Micros(15_000)));
        assert_eq!((id.as_str(), id.derive_part(1)), ("abcdefghijklmm", permit.claims.id));
    }

    #[test]
    fn json_matches_released_format() {
        let expected = r#"{"at":"2027-01-15T08:00:00.123456Z","provider":"google","consumer":"nightly","terms":{"id":"abcdefghijklmn","units_milli":1500,"cost_micros":7500,"price":77,"keep_ms":600000,"degraded":true}}"#;
        assert_eq!(serde_json::to_string(&build_permit()).unwrap(), expected);
    }

    #[test]
    fn decode_rejects_other_namespace_and_truncation() {
        assert_eq!(Permit::decode(ENCODED, 43), None);
        for length in 0..ENCODED.len() {
            assert_eq!(Permit::decode(&ENCODED[..length], 42), None, "{length}");
        }
    }

    #[test]
    fn decode_rejects_invalid_fields_with_a_valid_checksum() {
        let mutations: [fn(&mut Permit); 3] = [
            |permit| permit.claims.cost = Micros(-1),
            |permit| permit.claims.units = Units(Units::MAX_PER_CALL.0 + 1),
            |permit| permit.consumer = "a:b".into(),
        ];
        for mutate in mutations {
            let mut permit = build_permit();
            mutate(&mut permit);
            assert_eq!(Permit::decode(&permit.encode(42), 42), None, "{permit:?}");
        }
    }
}
