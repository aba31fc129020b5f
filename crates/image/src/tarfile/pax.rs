//! PAX extended headers: records of the form `LENGTH KEY=VALUE\n`.

use anyhow::{Context, Result};

pub const XATTR: &[u8] = b"SCHILY.xattr.";

/// The records of one header, in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Records(pub Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut next = || {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let length = decimal(&bytes[..space]).ok()?.try_into().ok()?;
            let record = bytes.split_off(..length)?.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            Some((record[..equals].to_vec(), record[equals + 1..].to_vec(), bytes.is_empty()))
        };
        let mut records = Vec::new();
        loop {
            let (key, value, last) = next().context("a PAX header is malformed")?;
            records.push((key, value));
            if last {
                return Ok(Self(records));
            }
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (key, value) in &self.0 {
            // The length counts its own digits.
            let digits = |number: usize| number.ilog10() as usize + 1;
            let rest = key.len() + value.len() + b" =\n".len();
            let length = rest + digits(rest + digits(rest));
            bytes.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
        }
        bytes
    }

    pub fn push(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push((key.into(), value.into()));
    }

    /// The last value of `key`. An empty one leaves the ordinary header's field in force.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0
            .iter()
            .rfind(|(name, _)| name == key.as_bytes())
            .map(|(_, value)| &value[..])
            .filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(decimal).transpose().with_context(|| format!("the PAX record {key} is malformed"))
    }

    /// The modification time in seconds and nanoseconds. As in Docker, none is before 1970.
    pub fn time(&self) -> Result<Option<(u64, u32)>> {
        let Some(text) = self.get("mtime") else { return Ok(None) };
        if text.starts_with(b"-") {
            return Ok(Some((0, 0)));
        }
        let mut parts = text.splitn(2, |&byte| byte == b'.');
        let seconds = decimal(parts.next().unwrap_or_default())?;
        let fraction: Vec<u8> =
            parts.next().unwrap_or_default().iter().copied().chain([b'0'; 9]).take(9).collect();
        Ok(Some((seconds, decimal(&fraction)? as u32)))
    }
}

pub fn decimal(text: &[u8]) -> Result<u64> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    number.context("a number in a tar header is malformed")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_value_survives(records in vec(("[a-zA-Z. ]{1,20}".prop_map(String::into_bytes), vec(any::<u8>(), 0..1100)), 1..4)) {
            let records = Records(records);
            prop_assert_eq!(Records::parse(&records.encode()).unwrap(), records);
        }
    }

    #[test]
    fn wrong_lengths_are_refused() {
        for bytes in
            ["0 a=b\n", "5 a=b\n", "7 a=b\n", "6 abc\n", "x a=b\n", "6 a=b\n6", "99999999999999999999 a=b\n"]
        {
            assert!(Records::parse(bytes.as_bytes()).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn fractions_are_scaled_and_early_times_clamped() {
        let time = |text: &str| Records(vec![("mtime".into(), text.into())]).time().unwrap();
        assert_eq!(time("12.5"), Some((12, 500_000_000)));
        assert_eq!(time("12.0000000019"), Some((12, 1)));
        assert_eq!(time("-3.5"), Some((0, 0)));
    }
}
