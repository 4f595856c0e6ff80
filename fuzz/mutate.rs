//! Changes that leave a graph well formed. Nearly every change of raw bytes ends in the decoder, before any operator.

use fastrand::Rng;
use serde_json::Value;

const EXTREMES: [i64; 10] =
    [17, 64, 1000, (1 << 20) - 1, i32::MAX as i64, i32::MIN as i64, 1 << 32, 1 << 62, i64::MAX, i64::MIN];

fn integer(random: &mut Rng) -> i64 {
    if random.u8(..4) == 0 { random.choice(EXTREMES).unwrap() } else { random.i64(-3..9) }
}

fn real(random: &mut Rng) -> f32 {
    random.choice([0.0, 0.5, 1.0, -1.0, 3.0, 1e-30, 1e5, 1e30, f32::INFINITY, f32::NAN]).unwrap()
}

/// Drops, repeats or moves one item.
fn rearrange<T: Clone>(items: &mut Vec<T>, random: &mut Rng) {
    let [from, to] = [(); 2].map(|()| random.usize(..items.len()));
    match random.u8(..4) {
        0 => items.insert(to, items[from].clone()),
        1 => items.swap(from, to),
        _ => drop(items.remove(from)),
    }
}

/// A protobuf field's value, read without its schema.
#[derive(Clone)]
enum Wire {
    Integer(u64),
    Float(f32),
    Double(f64),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

type Field = (u64, Wire);

fn read_integer(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|&byte| byte < 128)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |sum, &byte| sum << 7 | u64::from(byte & 127)))
}

fn write_integer(mut number: u64, bytes: &mut Vec<u8>) {
    while number >= 128 {
        bytes.push(number as u8 | 128);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(u8::is_ascii_graphic)
}

fn decode(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = read_integer(&mut bytes).filter(|&key| key >= 8)?;
        let value = match key & 7 {
            0 => Wire::Integer(read_integer(&mut bytes)?),
            1 => Wire::Double(f64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?)),
            5 => Wire::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
            2 => {
                let length = read_integer(&mut bytes)? as usize;
                let body = bytes.split_off(..length)?;
                let nested = if is_text(body) { None } else { decode(body) };
                nested.map_or_else(|| Wire::Bytes(body.to_vec()), Wire::Message)
            }
            _ => return None,
        };
        fields.push((key, value));
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (key, value) in fields {
        write_integer(*key, &mut bytes);
        let mut with_length = |body: &[u8]| {
            write_integer(body.len() as u64, &mut bytes);
            bytes.extend(body);
        };
        match value {
            Wire::Bytes(body) => with_length(body),
            Wire::Message(fields) => with_length(&encode(fields)),
            Wire::Integer(number) => write_integer(*number, &mut bytes),
            Wire::Float(number) => bytes.extend(number.to_le_bytes()),
            Wire::Double(number) => bytes.extend(number.to_le_bytes()),
        }
    }
    bytes
}

/// Every string, with the key of its field.
fn texts(fields: &[Field]) -> Vec<(u64, Vec<u8>)> {
    let of = |(key, value): &Field| match value {
        Wire::Bytes(bytes) if is_text(bytes) => vec![(*key, bytes.clone())],
        Wire::Message(fields) => texts(fields),
        _ => Vec::new(),
    };
    fields.iter().flat_map(of).collect()
}

fn weight(value: &Wire) -> usize {
    if let Wire::Message(fields) = value { 1 + fields.iter().map(|(_, value)| weight(value)).sum::<usize>() } else { 1 }
}

/// One of the items, each as likely as it is heavy.
fn weighted<T>(items: Vec<T>, weight: impl Fn(&T) -> usize, random: &mut Rng) -> Option<T> {
    let mut rest = random.usize(..items.iter().map(&weight).sum::<usize>().max(1));
    items.into_iter().find(|item| rest.checked_sub(weight(item)).map(|less| rest = less).is_none())
}

/// Changes one packed or raw number, which may be of any type.
fn change_bytes(bytes: &mut Vec<u8>, random: &mut Rng) {
    let (number, mut packed) = (integer(random), Vec::new());
    write_integer(number as u64, &mut packed);
    let (width, new) = match random.u8(..4) {
        0 => (8, number.to_le_bytes().to_vec()),
        1 => (4, real(random).to_le_bytes().to_vec()),
        2 => (4, (number as i32).to_le_bytes().to_vec()),
        _ => (1, packed),
    };
    if bytes.len() >= width {
        let start = random.usize(..bytes.len() / width) * width;
        bytes.splice(start..start + width, new);
    }
}

fn change_fields(fields: &mut Vec<Field>, texts: &[(u64, Vec<u8>)], operators: &[&str], random: &mut Rng) {
    if !fields.is_empty() && random.u8(..12) == 0 {
        return rearrange(fields, random);
    }
    let Some((key, value)) = weighted(fields.iter_mut().collect(), |field| weight(&field.1), random) else { return };
    match value {
        Wire::Integer(number) => *number = integer(random) as u64,
        Wire::Float(number) => *number = real(random),
        Wire::Double(number) => *number = real(random).into(),
        Wire::Bytes(bytes) if operators.iter().any(|name| name.as_bytes() == bytes) => {
            *bytes = random.choice(operators).unwrap().as_bytes().to_vec();
        }
        Wire::Bytes(bytes) if is_text(bytes) => {
            let alike: Vec<_> = texts.iter().filter(|(other, _)| other == key).collect();
            *bytes = random.choice(alike).map_or(Vec::new(), |(_, text)| text.clone());
        }
        Wire::Bytes(bytes) => change_bytes(bytes, random),
        Wire::Message(fields) => change_fields(fields, texts, operators, random),
    }
}

pub fn protobuf(bytes: &[u8], operators: &[&str], random: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = decode(bytes)?;
    let texts = texts(&fields);
    (0..random.usize(1..3)).for_each(|_| change_fields(&mut fields, &texts, operators, random));
    Some(encode(&fields))
}

/// How much there is to change. An attribute's tag is never read.
fn choices(value: &Value) -> usize {
    match value {
        Value::Object(members) => members.values().map(choices).sum(),
        Value::Array(items) => 1 + items.iter().map(choices).sum::<usize>(),
        Value::String(text) => usize::from(!text.contains(".a_")),
        _ => 3,
    }
}

fn change_value(value: &mut Value, operators: &[&str], random: &mut Rng) {
    let parts: Vec<&mut Value> = match value {
        Value::Array(items) if items.is_empty() => return items.push(integer(random).into()),
        Value::Array(items) if items.len() > 1 && random.u8(..10) == 0 => return rearrange(items, random),
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        Value::Bool(flag) => return *flag = !*flag,
        Value::String(text) if text.starts_with("1.") => {
            return *text = format!("1.{}", random.choice(operators).unwrap());
        }
        Value::String(text) if text.starts_with("0.t_") => {
            return *text =
                format!("0.t_{}", random.choice(["f16", "f32", "f64", "i8", "i32", "i64", "bool"]).unwrap());
        }
        Value::Number(number) if number.is_f64() => return *value = real(random).into(),
        _ => return *value = integer(random).into(),
    };
    if let Some(part) = weighted(parts, |part| choices(part), random) {
        change_value(part, operators, random);
    }
}

pub fn json(bytes: &[u8], operators: &[&str], random: &mut Rng) -> Option<Vec<u8>> {
    let mut value: Value = serde_json::from_slice(bytes).ok()?;
    let program = value.get_mut("program")?;
    (0..random.usize(1..3)).for_each(|_| change_value(program, operators, random));
    serde_json::to_vec(&value).ok()
}
