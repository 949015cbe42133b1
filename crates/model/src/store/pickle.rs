//! Reads a Python pickle as plain data. Nothing is imported or executed: a call is only recorded.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

/// An index into [`Pickle::values`]. Using indices means that shared and cyclic values cost no
/// extra memory or recursion.
pub type Id = usize;

/// Many times what a model with a hundred thousand weights needs.
const MAX_VALUES: usize = 1 << 23;

#[derive(Debug)]
pub enum Value<'a> {
    /// `None`, a boolean or a float. None of these is needed to describe a weight.
    Other,
    Integer(i64),
    Text(&'a str),
    /// A module, and a name in it.
    Global(&'a str, &'a str),
    /// A tuple, a list, or a dictionary's alternating keys and values.
    Items(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A persistent id, which refers to data stored outside the pickle.
    External(Id),
}

#[derive(Default)]
pub struct Pickle<'a> {
    pub values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'a> Pickle<'a> {
    /// Also returns the outermost value. Knows the opcodes of protocols 2 to 4 that plain data uses.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, Id)> {
        let (mut pickle, mut bytes) = (Self::default(), Bytes(bytes));
        loop {
            match bytes.number(1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                opcode => pickle.step(opcode, &mut bytes)?,
            }
            let held = pickle.values.len() + pickle.stack.len() + pickle.marks.len();
            ensure!(held <= MAX_VALUES, "its pickle is too large");
        }
    }

    fn step(&mut self, opcode: u8, bytes: &mut Bytes<'a>) -> Result<()> {
        let text = |bytes| std::str::from_utf8(bytes).context("its pickle holds bad text");
        let value = match opcode {
            // The protocol's number, and a frame's length.
            0x80 => return bytes.skip(1).map(drop),
            0x95 => return bytes.skip(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' => return self.remember(bytes.number(1)?),
            b'r' => return self.remember(bytes.number(4)?),
            0x94 => return self.remember(self.memo.len() as u64),
            b'h' => return self.recall(bytes.number(1)?),
            b'j' => return self.recall(bytes.number(4)?),
            b'a' => return self.extend(Some(1)),
            b's' => return self.extend(Some(2)),
            b'e' | b'u' => return self.extend(None),
            // An object's attributes, such as a state dictionary's version notes.
            b'b' => return self.pop().map(drop),
            b'N' | 0x88 | 0x89 => Value::Other,
            b'G' => bytes.skip(8).map(|_| Value::Other)?,
            b'K' => Value::Integer(bytes.number(1)? as i64),
            b'M' => Value::Integer(bytes.number(2)? as i64),
            b'J' => Value::Integer((bytes.number(4)? as i32).into()),
            0x8a => long(bytes.counted(1)?)?,
            b'X' => Value::Text(text(bytes.counted(4)?)?),
            0x8c => Value::Text(text(bytes.counted(1)?)?),
            b'c' => Value::Global(text(bytes.line()?)?, text(bytes.line()?)?),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                Value::Global(self.text(module)?, self.text(name)?)
            }
            b')' | b']' | b'}' => Value::Items(Vec::new()),
            0x85..=0x87 => Value::Items(self.pop_items(Some(usize::from(opcode - 0x84)))?),
            b't' => Value::Items(self.pop_items(None)?),
            b'Q' => Value::External(self.pop()?),
            b'R' => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match self.values[function] {
                    Value::Global("collections", "OrderedDict") => Value::Items(Vec::new()),
                    _ => Value::Call { function, arguments },
                }
            }
            other => bail!("its pickle holds more than plain weights (opcode {other:#04x})"),
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    pub fn text(&self, id: Id) -> Result<&'a str> {
        match self.values[id] {
            Value::Text(text) => Ok(text),
            _ => bail!("its pickle lacks a name"),
        }
    }

    pub fn size(&self, id: Id) -> Result<usize> {
        match self.values[id] {
            Value::Integer(size @ 0..) => Ok(size as usize),
            _ => bail!("its pickle lacks a size"),
        }
    }

    pub fn items(&self, id: Id) -> Result<&[Id]> {
        match &self.values[id] {
            Value::Items(items) => Ok(items),
            _ => bail!("its pickle holds something other than a dictionary of weights"),
        }
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context(MALFORMED)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context(MALFORMED)
    }

    /// Pops `count` items, or all of those since the last mark.
    fn pop_items(&mut self, count: Option<usize>) -> Result<Vec<Id>> {
        let start = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(start.context(MALFORMED)?))
    }

    fn extend(&mut self, count: Option<usize>) -> Result<()> {
        let (new, top) = (self.pop_items(count)?, self.top()?);
        let Value::Items(items) = &mut self.values[top] else { bail!(MALFORMED) };
        items.extend(new);
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        ensure!(key < MAX_VALUES as u64, MALFORMED);
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<()> {
        self.stack.push(*self.memo.get(&key).context(MALFORMED)?);
        Ok(())
    }
}

const MALFORMED: &str = "its pickle is malformed";

/// Two's complement, little-endian.
fn long(bytes: &[u8]) -> Result<Value<'static>> {
    ensure!(bytes.len() <= 8, "its pickle holds a huge number");
    let sign = bytes.last().map_or(0, |&high| i64::from(high as i8) >> 7);
    Ok(Value::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte))))
}

/// A cursor over the pickle's bytes.
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        self.0.split_off(..count as usize).context("a record is cut short")
    }

    fn skip(&mut self, count: u64) -> Result<&mut Self> {
        self.take(count)?;
        Ok(self)
    }

    /// Unsigned and little-endian, of at most 8 bytes.
    fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A length of `width` bytes, then as many bytes as it says.
    fn counted(&mut self, width: u64) -> Result<&'a [u8]> {
        let count = self.number(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == b'\n').unwrap_or(self.0.len());
        Ok(&self.take(length as u64 + 1)?[..length])
    }
}
