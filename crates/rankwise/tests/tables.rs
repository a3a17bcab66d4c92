//! Record batches as messages.
#![cfg(feature = "arrow")]

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, Float64Array, ListArray, NullArray, RecordBatch, StringArray,
    StringViewArray, StructArray,
};
use rankwise::exchange::{Exchange, Frame, Message, Table};
use rankwise::testing::ranks;
use rstest::rstest;

fn batch() -> RecordBatch {
    let rows = || (0..3000).map(|row| (row % 7 != 3).then_some(row));
    let text = || rows().map(|row| row.map(|row| "é".repeat(row as usize % 20)));
    let numbers: ArrayRef = Arc::new(rows().map(|row| row.map(f64::from)).collect::<Float64Array>());
    let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
        rows().map(|row| row.map(|row| [Some(row), None])),
    ));
    let columns: [(_, ArrayRef); 8] = [
        ("numbers", numbers.clone()),
        ("flags", Arc::new(rows().map(|row| row.map(|row| row % 3 == 0)).collect::<BooleanArray>())),
        ("strings", Arc::new(text().collect::<StringArray>())),
        ("views", Arc::new(text().collect::<StringViewArray>())),
        (
            "words",
            Arc::new(
                rows()
                    .map(|row| row.map(|row| ["a", "b"][row as usize % 2]))
                    .collect::<DictionaryArray<Int32Type>>(),
            ),
        ),
        ("lists", lists.clone()),
        ("nested", Arc::new(StructArray::try_from(vec![("x", numbers), ("y", lists)]).unwrap())),
        ("nothing", Arc::new(NullArray::new(3000))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

#[rstest]
fn all_kinds_of_column_survive_on_the_host_and_on_a_device(
    #[values((0, 3000), (13, 1500), (5, 0))] rows: (usize, usize),
) {
    let batch = batch().slice(rows.0, rows.1);
    ranks(2, |comm| {
        let on_device = comm.device().map(|_| Table::from(&batch).to_device(&comm)).transpose()?;
        if comm.rank() == 0 {
            comm.send_message(Message::from_batch(&batch)?, 1)?;
            return Ok(on_device
                .iter()
                .try_for_each(|table| comm.send_message(Message::from_table(table)?, 1))?);
        }
        assert_eq!(comm.recv_message(0)?.to_batch()?, batch);
        if on_device.is_some() {
            let table = comm.recv_message(0)?.to_table()?;
            assert!(table.to_batch().is_err() && table.to_host(&comm)?.to_batch()? == batch);
        }
        Ok(())
    });
}

#[test]
fn nothing_is_copied_either_way() {
    let batch = batch();
    let address = |batch: &RecordBatch| batch.column(2).to_data().buffers()[1].as_ptr();
    assert_eq!(address(&Message::from_batch(&batch).unwrap().to_batch().unwrap()), address(&batch));
}

#[rstest]
#[case::bad_utf8(|table: &mut Table| table.columns[2].buffers[1] = Frame::new(vec![0xffu8; 100_000]))]
#[case::short_values(|table: &mut Table| table.columns[0].buffers[0] = Frame::new(vec![0u8; 8]))]
#[case::short_bitmap(|table: &mut Table| table.columns[0].validity = Some((Frame::new(vec![0u8; 8]), 0)))]
#[case::stray_key(|table: &mut Table| table.columns[4].buffers[0] = Frame::new(vec![9i32; 3000]))]
#[case::no_child(|table: &mut Table| table.columns[5].children.clear())]
#[case::absurd_length(|table: &mut Table| table.columns[7].len = usize::MAX)]
fn a_damaged_table_is_refused(#[case] damage: fn(&mut Table)) {
    let mut table = Table::from(&batch());
    damage(&mut table);
    assert!(Message::from_table(&table).unwrap().to_batch().unwrap_err().to_string().contains("not valid"));
}
