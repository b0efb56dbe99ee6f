//! A table with a column of text, for a pretrained encoder.

use std::path::Path;

use super::columns::Scale;
use super::file::name_key;
use super::reading::Reading;
use super::{Kind, Output, Spelling, Split, TableOptions, TablePreparation, answers, read, split};
use crate::data::examples::{Source, Targets};
use crate::data::names::{extension, some_of};
use crate::data::split::chosen;
use crate::data::{Account, Dataset, Examples, Preparation, Questions, pad_sequences_to};
use crate::error::require;
use crate::models::{Tokenizer, padded_len};
use crate::{Device, Result, Tensor, io};

/// A tokenizer, and the most tokens that its model reads.
pub type Reader<'a> = (&'a Tokenizer, usize);

struct Texts {
    rows: Vec<Vec<i32>>,
    most: usize,
}

impl Texts {
    fn of<'a>(texts: impl Iterator<Item = &'a str>, (tokenizer, most): Reader, account: &mut Account) -> Result<Self> {
        let encoded = texts.map(|text| tokenizer.encode_within(text, most)).collect::<Result<Vec<_>>>()?;
        account.cut += encoded.iter().filter(|(_, is_cut)| *is_cut).count();
        account.notes.extend(
            (account.cut > 0).then(|| format!("texts that are cut at the model's {most} tokens: {}", account.cut)),
        );
        Ok(Self { rows: encoded.into_iter().map(|(tokens, _)| tokens).collect(), most })
    }
}

impl Source for Texts {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let time = indices.iter().map(|&index| self.lengths(index)[1]).max().unwrap_or(1);
        Ok((pad_sequences_to(&chosen(&self.rows, indices), time, -1, device)?.0, None))
    }

    fn lengths(&self, index: usize) -> [usize; 2] {
        [self.rows[index].len(), padded_len(self.rows[index].len().max(1)).min(self.most)]
    }

    /// Each batch gives a gradient for every weight, and only attention works on the padding.
    fn batch_cost(&self) -> usize {
        2048
    }
}

/// The column that is named, or else the only one but for the target.
fn text_column(reading: &Reading, options: &TableOptions) -> Result<usize> {
    let table = &reading.table;
    if let Some(name) = &options.text {
        return table.column(name);
    }
    let target = options.target.as_ref().and_then(|name| table.column(name).ok());
    match (0..table.header.len())
        .filter(|&column| Some(column) != target && !table.header[column].is_empty())
        .collect::<Vec<_>>()[..]
    {
        [only] => Ok(only),
        _ => Err(table.error(format_args!(
            "give --text, the column that the model is to read: one of {}",
            some_of(&table.header)
        ))),
    }
}

pub fn load(
    path: &Path,
    options: &TableOptions,
    resumed: Option<&TablePreparation>,
    reader: Reader,
) -> Result<Dataset> {
    let mut options = options.over(resumed.map(|saved| saved.options.clone()).unwrap_or_default());
    let mut account = Account::default();
    let wanted = Vec::from_iter(options.target.iter().chain(&options.text).map(String::as_str));
    let mut reading = read(path, &wanted, options.spelling, Kind::Prose, &mut account)?;
    let column = text_column(&reading, &options)?;
    let rows = reading.table.rows.len();
    reading.table.rows.retain(|row| !row.cell(column).is_empty());
    let name = reading.table.header[column].clone();
    account.pass_over(rows - reading.table.rows.len(), format!("rows with no {name:?}"));
    let Split { target, output, parts, targets: [train_targets, test_targets], .. } =
        split(&mut reading, &mut options, &mut account)?;
    require!(in path, target != column, "{name:?} cannot be both --text and --target");
    let others = reading.table.header.iter().enumerate().filter(|(place, _)| ![target, column].contains(place));
    account.list("columns that are not used", others.map(|(_, name)| name));

    let all = Texts::of(reading.table.texts(column), reader, &mut account)?;
    let mut checksum = flate2::Crc::new();
    parts[0].iter().for_each(|&row| checksum.update(bytemuck::cast_slice(&all.rows[row])));
    checksum.update(&train_targets.bytes()?);
    let of = |part: &[usize], targets| {
        Examples::new(Texts { rows: chosen(&all.rows, part), ..all }, targets, &[all.most], checksum.sum())
    };
    let style = Some((reading.table.separator.into(), reading.spelling));
    let own =
        TablePreparation { options: TableOptions { text: Some(name), ..options }, columns: Vec::new(), output, style };
    Ok(Dataset {
        train: of(&parts[0], train_targets),
        test: of(&parts[1], test_targets),
        preparation: Preparation::Table(own),
        account,
    })
}

impl TablePreparation {
    /// That of a finished model of texts, which gives these `classes`, or with none a quantity in its own units.
    pub(crate) fn of_texts(trained_with: Option<&Self>, classes: &[String]) -> Self {
        let output = if classes.is_empty() { Output::Value(Scale::PLAIN) } else { Output::Classes(classes.to_vec()) };
        Self {
            options: trained_with.map(|own| own.options.clone()).unwrap_or_default(),
            columns: Vec::new(),
            output,
            style: None,
        }
    }
}

/// Whether `line` is a header with the column that was trained on, and not a text that has that word between commas.
fn is_header(line: &str, options: &TableOptions) -> bool {
    let cells = Vec::from_iter(line.split(['\t', ',', ';', '|']).map(|cell| cell.trim().trim_matches('"')));
    let names = |column: &Option<String>| {
        column.as_ref().is_some_and(|x| cells.iter().any(|cell| name_key(cell) == name_key(x)))
    };
    let has_only_words = cells.iter().all(|cell| !cell.contains(' ') || options.text.as_deref() == Some(cell));
    names(&options.text) && (has_only_words || line.contains('\t') || names(&options.target))
}

/// The rows of a table, or the lines of a file that neither its name, its first line nor `text` shows to be one.
pub fn questions(
    path: &Path,
    own: &TablePreparation,
    text: Option<&str>,
    spelling: Spelling,
    reader: Reader,
) -> Result<Questions> {
    let mut account = Account::default();
    let ending = extension(path);
    require!(in path, !ending.starts_with("json"), "texts are not read from JSON; give a CSV file, or a text on each line");
    let may_be_lines =
        ending == "txt" || (own.options.text.is_none() && !["csv", "tsv", "tab", "psv"].contains(&&*ending));
    let lines = (text.is_none() && may_be_lines).then(|| io::read_text(path)).transpose()?;
    let (texts, answers) = if let Some(all) =
        lines.filter(|all| !all.lines().take(1).any(|x| is_header(x, &own.options)))
    {
        (Texts::of(all.lines(), reader, &mut account)?, vec![None; all.lines().count()])
    } else {
        let options = TableOptions { text: text.map(Into::into).or(own.options.text.clone()), ..own.options.clone() };
        let reading =
            read(path, options.text.as_deref().as_slice(), spelling.or(options.spelling), Kind::Prose, &mut account)?;
        require!(in path, !reading.table.rows.is_empty(), "there are no rows under the header");
        let column = text_column(&reading, &options)?;
        if text.is_none() && (may_be_lines || own.options.text.is_none()) {
            account.notes.push(format!("the texts are those under the header {:?}", reading.table.header[column]));
        }
        (Texts::of(reading.table.texts(column), reader, &mut account)?, answers(&reading, own)?)
    };
    Ok(Questions::numbered(path, answers, Examples::new(texts, Targets::None, &[reader.1], 0), account.into_notes()))
}
