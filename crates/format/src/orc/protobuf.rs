//! Walks a Protocol Buffers message. It allocates nothing, so a footer cannot cost more memory than
//! the fields that are kept.

use crate::wire::{take, varint};
use crate::{Result, Unmapped};

/// The value of one field of a message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Value<'a> {
    Integer(u64),
    /// A string, a message or a packed list.
    Bytes(&'a [u8]),
}

/// Calls `field` with each field's number and value. Those of fixed width are skipped.
pub(super) fn fields<'a>(
    mut message: &'a [u8],
    mut field: impl FnMut(u64, Value<'a>) -> Result<()>,
) -> Result<()> {
    let rest = &mut message;
    while !rest.is_empty() {
        let key = varint(rest)?;
        // The low three bits are the wire type: 0 is a varint, 2 a length and then bytes, and 1 and
        // 5 have a fixed width. The other bits are the field's number.
        match key & 7 {
            0 => field(key >> 3, Value::Integer(varint(rest)?))?,
            1 => _ = take(rest, 8)?,
            2 => {
                let length = varint(rest)?;
                field(key >> 3, Value::Bytes(take(rest, length)?))?;
            }
            5 => _ = take(rest, 4)?,
            _ => return Err(Unmapped::Damaged("a value has an unknown type")),
        }
    }
    Ok(())
}

/// The integer fields numbered 1 to `N`. An absent one is zero.
pub(super) fn integers<const N: usize>(message: &[u8]) -> Result<[u64; N]> {
    let mut values = [0; N];
    fields(message, |number, value| {
        if let (1.., Value::Integer(value)) = (number, value)
            && number <= N as u64
        {
            values[number as usize - 1] = value;
        }
        Ok(())
    })?;
    Ok(values)
}
