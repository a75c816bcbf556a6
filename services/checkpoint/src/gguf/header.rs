//! The header of a GGUF file. No size in it is believed before the file is seen to be that long.

use serde_json::{Map, Value};

/// More values than the largest tokenizer has.
const MAX_VALUES: usize = 1 << 22;
const MAX_STRING_BYTES: usize = 16 << 20;
const MAX_TENSORS: usize = 1 << 16;

/// A tensor as the header lists it.
pub struct Listed {
    pub name: String,
    /// The slowest dimension first.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the start of the file.
    pub offset: usize,
}

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Listed>,
    /// Each tensor starts at the first multiple of this after the one before it.
    pub alignment: usize,
}

type Read<T> = Result<T, String>;

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Read<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or("it ends within its header")?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn word(&mut self) -> Read<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Read<usize> {
        self.bytes().map(|bytes| u64::from_le_bytes(bytes) as usize)
    }

    /// A number of things that each take at least a byte.
    fn count(&mut self, what: &str, most: usize) -> Read<usize> {
        let count = self.size()?;
        (count <= most.min(self.rest.len()))
            .then_some(count)
            .ok_or_else(|| format!("it claims {count} {what}"))
    }

    fn string(&mut self) -> Read<String> {
        let len = self.count("bytes in a string", MAX_STRING_BYTES)?;
        Ok(String::from_utf8_lossy(self.rest.split_off(..len).unwrap_or_default()).into())
    }

    fn value(&mut self, kind: u32, depth: u32) -> Read<Value> {
        self.values_left = self.values_left.checked_sub(1).ok_or("it has too many values")?;
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth < 4 => {
                let kind = self.word()?;
                let count = self.count("values in a list", self.values_left)?;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Read<_>>()?
            }
            10 => self.size()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(format!("it has a value of type {kind}")),
        })
    }

    fn tensor(&mut self) -> Read<Listed> {
        let name = self.string()?;
        let rank = self.word()?;
        if rank > 4 {
            return Err(format!("{name:?} claims {rank} dimensions"));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Read<Vec<_>>>()?;
        shape.reverse();
        Ok(Listed { name, shape, kind: self.word()?, offset: self.size()? })
    }
}

/// The error says what is wrong with the file.
pub fn read(file: &[u8]) -> Read<Header> {
    let mut reader = Reader { rest: file, values_left: MAX_VALUES };
    if reader.bytes()? != *b"GGUF" {
        return Err("it does not begin with GGUF".into());
    }
    let version = reader.word()?;
    if !(2..=3).contains(&version) {
        return Err(format!("its version is {version}, and not 2 or 3 in little-endian order"));
    }
    let tensors = reader.count("tensors", MAX_TENSORS)?;
    let keys = reader.count("keys", MAX_TENSORS)?;
    let mut metadata = Map::new();
    for _ in 0..keys {
        let key = reader.string()?;
        let kind = reader.word()?;
        metadata.insert(key, reader.value(kind, 0)?);
    }
    let mut tensors = (0..tensors).map(|_| reader.tensor()).collect::<Read<Vec<_>>>()?;
    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment
        .filter(|bytes| bytes.is_power_of_two() && *bytes < 1 << 30)
        .ok_or("its alignment is no power of two")?;
    let start = (file.len() - reader.rest.len()).next_multiple_of(alignment as usize);
    tensors.iter_mut().for_each(|tensor| tensor.offset = tensor.offset.saturating_add(start));
    Ok(Header { metadata, tensors, alignment: alignment as usize })
}
