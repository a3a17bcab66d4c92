//! Arrow tables as messages, whose frames are their buffers.

use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions, make_array};
use arrow_data::{ArrayData, ArrayDataBuilder};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use rankwise_core::{Buffer, Comm, Device, Error, Loan, Memory, Result};
use serde::{Deserialize, Serialize};

use crate::values::encode;
use crate::{Frame, Message};

/// An array in Arrow's layout, whose buffers `B` may be on a device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column<B = Frame> {
    /// The number of elements.
    pub len: usize,
    /// The element of the buffers at which it starts.
    pub offset: usize,
    /// The bitmap of valid elements, with the bit at which it starts.
    pub validity: Option<(B, usize)>,
    /// The other buffers that Arrow's format has for its type.
    pub buffers: Vec<B>,
    /// The arrays of a nested type, or the values of a dictionary.
    pub children: Vec<Column<B>>,
}

impl<B> Column<B> {
    /// A column of `len` values of a fixed width, none of them null.
    pub fn plain(len: usize, values: B) -> Column<B> {
        Column { len, offset: 0, validity: None, buffers: vec![values], children: Vec::new() }
    }

    fn try_map<C>(&self, change: &mut impl FnMut(&B) -> Result<C>) -> Result<Column<C>> {
        Ok(Column {
            len: self.len,
            offset: self.offset,
            validity: self.validity.as_ref().map(|(bits, at)| Ok((change(bits)?, *at))).transpose()?,
            buffers: self.buffers.iter().map(&mut *change).collect::<Result<_>>()?,
            children: self.children.iter().map(|child| child.try_map(change)).collect::<Result<_>>()?,
        })
    }
}

/// A record batch whose buffers may be on a device. For one on the host, [`Message`] converts directly.
#[derive(Clone, Debug)]
pub struct Table {
    /// The names and types of the columns.
    pub schema: SchemaRef,
    /// The number of rows.
    pub rows: usize,
    /// One for each field of the schema.
    pub columns: Vec<Column>,
}

/// A message's metadata: the table, with the numbers of frames for its buffers.
type Layout = (Schema, usize, Vec<Column<usize>>);

struct ArrowBytes(arrow_buffer::Buffer);

impl Buffer for ArrowBytes {
    type Elem = u8;

    fn lend<'a>(&'a self, _: Option<&'a dyn Device>) -> Loan<'a, u8> {
        self.0.as_slice().into()
    }
}

struct HostFrame(Frame);

impl AsRef<[u8]> for HostFrame {
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice().unwrap_or_default()
    }
}

fn column_of(data: &ArrayData) -> Column {
    let frame = |buffer: &arrow_buffer::Buffer| Frame::new(ArrowBytes(buffer.clone()));
    Column {
        len: data.len(),
        offset: data.offset(),
        validity: data.nulls().map(|nulls| (frame(nulls.buffer()), nulls.offset())),
        buffers: data.buffers().iter().map(frame).collect(),
        children: data.child_data().iter().map(column_of).collect(),
    }
}

fn child_types(data_type: &DataType) -> Vec<&DataType> {
    use DataType::{
        Dictionary, FixedSizeList, LargeList, LargeListView, List, ListView, Map, RunEndEncoded, Struct,
        Union,
    };
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => vec![item.data_type()],
        Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        Dictionary(_, values) => vec![values],
        RunEndEncoded(ends, values) => vec![ends.data_type(), values.data_type()],
        _ => Vec::new(),
    }
}

/// Arrow validates all of it: offsets, UTF-8, dictionary keys and null counts.
fn array_of(column: &Column<arrow_buffer::Buffer>, data_type: &DataType) -> Result<ArrayData, ArrowError> {
    let wrong = |what: &str| ArrowError::InvalidArgumentError(format!("{what} of a column of {data_type}"));
    let types = Some(child_types(data_type))
        .filter(|types| types.len() == column.children.len())
        .ok_or_else(|| wrong("the children do not fit the type"))?;
    let children = column
        .children
        .iter()
        .zip(types)
        .map(|(child, data_type)| array_of(child, data_type))
        .collect::<Result<_, _>>()?;
    let nulls = column.validity.as_ref().map(|(bits, at)| match at.checked_add(column.len) {
        Some(end) if end.div_ceil(8) <= bits.len() => {
            Ok(arrow_buffer::BooleanBuffer::new(bits.clone(), *at, column.len).into())
        }
        _ => Err(wrong("the bitmap is too short for the length")),
    });
    if column.len.max(column.offset) as u64 > crate::wire::LARGEST_FRAME {
        return Err(wrong("the length is absurd"));
    }
    let builder = ArrayDataBuilder::new(data_type.clone())
        .len(column.len)
        .offset(column.offset)
        .nulls(nulls.transpose()?);
    builder.buffers(column.buffers.clone()).child_data(children).align_buffers(true).build()
}

impl Table {
    fn try_map<C>(&self, mut change: impl FnMut(&Frame) -> Result<C>) -> Result<Vec<Column<C>>> {
        self.columns.iter().map(|column| column.try_map(&mut change)).collect()
    }

    /// The table with all buffers on `comm`'s device.
    pub fn to_device(&self, comm: &Comm) -> Result<Table> {
        let columns = self.try_map(|frame| {
            if frame.memory() == Memory::Host {
                comm.to_device(frame.as_slice::<u8>()?).map(Frame::new)
            } else {
                Ok(frame.clone())
            }
        });
        Ok(Table { columns: columns?, ..self.clone() })
    }

    /// The table with all buffers on the host.
    pub fn to_host(&self, comm: &Comm) -> Result<Table> {
        let columns = self.try_map(|frame| {
            if frame.memory() == Memory::Host {
                Ok(frame.clone())
            } else {
                comm.to_host(frame).map(Frame::new)
            }
        });
        Ok(Table { columns: columns?, ..self.clone() })
    }

    /// The record batch over the same buffers.
    ///
    /// # Errors
    /// If a buffer is on a device, or the buffers are no valid Arrow data of the schema's types.
    pub fn to_batch(&self) -> Result<RecordBatch> {
        let shared = |frame: &Frame| {
            frame
                .as_slice::<u8>()
                .map(|_| arrow_buffer::Buffer::from(bytes::Bytes::from_owner(HostFrame(frame.clone()))))
        };
        let columns = self.try_map(shared)?;
        let build = || {
            if columns.len() != self.schema.fields().len() {
                return Err(ArrowError::SchemaError("the columns do not fit the schema".into()));
            }
            let array =
                |(column, field): (_, &Arc<Field>)| array_of(column, field.data_type()).map(make_array);
            let arrays = columns.iter().zip(self.schema.fields()).map(array).collect::<Result<_, _>>()?;
            RecordBatch::try_new_with_options(
                self.schema.clone(),
                arrays,
                &RecordBatchOptions::new().with_row_count(Some(self.rows)),
            )
        };
        // For some types that make no sense, such as a negative width, Arrow panics where it could refuse.
        let built = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build));
        let built = built.unwrap_or_else(|panic| {
            Err(ArrowError::SchemaError(rankwise_core::wait::panic_text(&*panic).into()))
        });
        built.map_err(|error| Error::Invalid(format!("a table is not valid: {error}")))
    }
}

impl From<&RecordBatch> for Table {
    fn from(batch: &RecordBatch) -> Table {
        Table {
            schema: batch.schema(),
            rows: batch.num_rows(),
            columns: batch.columns().iter().map(|array| column_of(&array.to_data())).collect(),
        }
    }
}

impl Message {
    /// The message whose frames are the buffers of `table`.
    pub fn from_table(table: &Table) -> Result<Message> {
        let mut frames = Vec::new();
        let columns = table.try_map(|frame| {
            frames.push(frame.clone());
            Ok(frames.len() - 1)
        })?;
        Ok(Message { metadata: encode(&(&*table.schema, table.rows, columns))?, frames })
    }

    /// The table that [`from_table`](Self::from_table) or [`from_batch`](Self::from_batch) made this of.
    pub fn to_table(&self) -> Result<Table> {
        let (schema, rows, columns): Layout = ciborium::from_reader(&self.metadata[..])
            .map_err(|_| Error::Invalid("the message is no table".into()))?;
        let mut frame = |&number: &usize| {
            self.frames
                .get(number)
                .cloned()
                .ok_or_else(|| Error::Invalid("a table lacks one of its frames".into()))
        };
        Ok(Table {
            schema: Arc::new(schema),
            rows,
            columns: columns.iter().map(|column| column.try_map(&mut frame)).collect::<Result<_>>()?,
        })
    }

    /// The message whose frames are the buffers of `batch`. Nothing is copied.
    pub fn from_batch(batch: &RecordBatch) -> Result<Message> {
        Message::from_table(&batch.into())
    }

    /// The record batch over this message's frames, validated.
    pub fn to_batch(&self) -> Result<RecordBatch> {
        self.to_table()?.to_batch()
    }
}
