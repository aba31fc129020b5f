//! Kubernetes' quantities, such as `64Mi`, `1.5G` and `1e6`.

use crate::{field::Field, yaml::Value};

/// Rounded up, as the kubelet does.
pub fn bytes(field: &Field<'_>) -> Option<u64> {
    let bytes = match field.value() {
        Value::Null => return None,
        Value::Integer(number) => u64::try_from(*number).ok(),
        Value::Text(text) | Value::Float(text) => parse(text),
        _ => None,
    };
    if bytes.is_none() {
        field.refuse(format!("`{}` must be a size, such as 64Mi", field.name()));
    }
    bytes
}

fn parse(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let place = |units: [&str; 7]| {
        units.into_iter().zip(0u8..).find(|(unit, _)| *unit == suffix).map(|(_, place)| place)
    };
    let (twos, tens) =
        match (place(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]), place(["", "k", "M", "G", "T", "P", "E"])) {
            (Some(place), _) => (10 * place, 0),
            (_, Some(place)) => (0, 3 * i32::from(place)),
            _ if suffix == "m" => (0, -3),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        };
    let tens = tens.checked_sub(fraction.len().try_into().ok()?)?;
    let (scaled, power) = (digits.checked_mul(1 << twos)?, 10u128.checked_pow(tens.unsigned_abs())?);
    (if tens < 0 { scaled.div_ceil(power) } else { scaled.checked_mul(power)? }).try_into().ok()
}
