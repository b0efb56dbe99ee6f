//! `evaluate`.

use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::frontend::{Frontend, counter, downloads};
use super::language::{LoadArgs, TemplateArgs};
use super::rewards::RewardArgs;
use super::values::{Count, Data, GivenData, NotNegative};
use crate::data::{Columns, Corpus, CorpusOptions, DataFiles, DataSource, Question, read_questions};
use crate::error::require;
use crate::models::{Prompt, ReplyOptions, Session};
use crate::setting::{DATA, GENERATE, OUT, REWARD, TEMPERATURE, TOKENS};
use crate::train::{Evaluation, Judged, Judgement, Reward, Rewards, Work};
use crate::{Error, Result, io};

const USUAL_TOKENS: usize = 512;
const ANSWERS: &str = "Answers";

declare! {
    /// Measure a language model's loss and perplexity on some data, or judge its answers
    ///
    /// The data is read as `finetune` reads it, and the same tokens are scored: all of a text, or an example's answers.
    pub struct EvaluateArgs {
        /// Files of text, JSON, CSV, Parquet or Arrow, a folder of them, or OWNER/NAME on the hub. The last two may end in :SPLIT
        #[arg(long, value_name = "PATH|NAME", num_args = 1.., required = true)]
        data: Vec<Data>,
        /// Which columns hold which fields, as in prompt=question,completion=answer
        #[arg(long, value_name = "FIELD=COLUMN,...")]
        columns: Option<Columns>,
        /// Tokens in an example [default: 128 of a text, up to 1024 of an example, and no more than the model reads]
        #[arg(long, value_name = "N")]
        context: Option<Count>,
        #[command(flatten)]
        template: TemplateArgs,
        /// Print one line of JSON with the figures
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        load: LoadArgs,

        /// Answer each example, and report exact match and any reward. With --adapter, do so before and after
        #[arg(long, help_heading = ANSWERS)]
        generate: bool,
        /// The JSON Lines file to write the answers to [default: answers.jsonl, with a number if that exists]
        #[arg(long, value_name = "FILE", help_heading = ANSWERS)]
        out: Option<PathBuf>,
        /// The most tokens in an answer [default: 512]
        #[arg(long, value_name = "N", help_heading = ANSWERS)]
        tokens: Option<Count>,
        /// Sample the answers at this temperature [default: 0, which is greedy decoding]
        #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = ANSWERS)]
        temperature: Option<NotNegative>,
        #[command(flatten)]
        rewards: RewardArgs,
    }
}

/// What has been measured of one model.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Scores {
    /// Unless the examples are only questions.
    pub evaluation: Option<Evaluation>,
    /// If it has answered them.
    pub judgement: Option<Judgement>,
}

/// The result of `evaluate`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Evaluated {
    /// Those of the model, with any adapters.
    pub scores: Scores,
    /// Those without the adapters, if it has answered.
    pub before: Option<Scores>,
    /// The file that holds the answers.
    pub answers: Option<PathBuf>,
}

impl EvaluateArgs {
    /// Loads the model and measures it. `reward` is one more for its answers.
    pub fn run(&self, reward: Option<Reward>, frontend: &dyn Frontend) -> Result<Evaluated> {
        let GivenData { first_path, more_paths, records } = GivenData::of(&self.data)?;
        let paths = Vec::from_iter(first_path.into_iter().chain(more_paths));
        let files = (!paths.is_empty()).then(|| DataFiles::find(&paths, downloads(frontend))).transpose()?;
        let source = files.as_ref().map(DataSource::Files).or(records.as_ref().map(DataSource::Records));
        let source = source.ok_or_else(|| Error::job(format_args!("{DATA} must be given")))?;
        let rewards = self.rewards.rewards(reward);
        if self.generate {
            return self.judge(source, &rewards, frontend);
        }
        require!(
            rewards.is_empty() && self.out.is_none() && self.tokens.is_none() && self.temperature.is_none(),
            "{REWARD}, {OUT}, {TOKENS} and {TEMPERATURE} are for {GENERATE}"
        );
        let corpus = self.corpus(source)?;
        let session = self.load.load(Work::Evaluate { context: self.context.map(Count::get) }, frontend)?;
        let session = self.with_template_defaults(session)?;
        let measure = || self.evaluation(&session, &corpus, frontend);
        let evaluation = self.load.device.profiled(session.model().device(), frontend, measure)?;
        for note in &evaluation.notes {
            frontend.note(note);
        }
        Ok(Evaluated { scores: Scores { evaluation: Some(evaluation), judgement: None }, before: None, answers: None })
    }

    fn corpus(&self, source: DataSource) -> Result<Corpus> {
        let columns = self.columns.clone().unwrap_or_default();
        Corpus::open_with(
            source,
            CorpusOptions { columns, context: self.context.map(Count::get), ..CorpusOptions::default() },
        )
    }

    fn with_template_defaults(&self, session: Session) -> Result<Session> {
        let tokenizer = session.tokenizer().clone().with_template_defaults(&self.template.variables())?;
        Ok(session.with_tokenizer(tokenizer))
    }

    fn evaluation(&self, session: &Session, corpus: &Corpus, frontend: &dyn Frontend) -> Result<Evaluation> {
        Evaluation::of(session.model(), session.tokenizer(), corpus, self.context.map(Count::get), counter(frontend))
    }

    fn judge(&self, source: DataSource, rewards: &[Reward], frontend: &dyn Frontend) -> Result<Evaluated> {
        let questions = read_questions(source, &self.columns.clone().unwrap_or_default())?;
        // Questions that have only an `answer` are not examples to learn, and so have no loss.
        let corpus = self.corpus(source).ok();
        let path = self.answers_path(source)?;
        let mut rewards = Rewards::start(rewards, self.rewards.timeout())?;
        questions.iter().try_for_each(|question| rewards.check(question))?;
        let options = ReplyOptions {
            tokens: self.tokens.map_or(USUAL_TOKENS, Count::get),
            temperature: Some(self.temperature.map_or(0.0, NotNegative::get)),
            seed: Some(0),
            ..ReplyOptions::default()
        };
        let longest = questions
            .iter()
            .map(|question| &question.prompt)
            .map(Prompt::whole_text)
            .max_by_key(String::len)
            .unwrap_or_default();
        let work = Work::Generate { prompt: &longest, tokens: options.tokens };
        let device = self.load.device.open()?;
        let inference = self.load.inference();
        let session = self.with_template_defaults(inference.load(work, &device, downloads(frontend))?)?;
        let questions = answerable(questions, &session, &options, frontend)?;
        let mut measure = |session: Session, scores: &mut Scores| -> Result<()> {
            scores.judgement.get_or_insert_default().add(
                &session,
                &questions,
                &options,
                &mut rewards,
                counter(frontend),
            )?;
            match corpus.as_ref().map(|corpus| self.evaluation(&session, corpus, frontend)).transpose() {
                Ok(evaluation) => scores.evaluation = evaluation,
                Err(error) => frontend.note(&format!("there is no loss: {error}")),
            }
            crate::Interrupt::check()
        };
        // The answers have taken long, so they are written whatever fails after them.
        let mut evaluated = Evaluated { scores: Scores::default(), before: None, answers: Some(path.clone()) };
        let mut outcome = self.load.device.profiled(&device, frontend, || measure(session, &mut evaluated.scores));
        if outcome.is_ok() && inference.adapter.is_some() {
            outcome = inference
                .load_base(work, &device, downloads(frontend))
                .and_then(|base| measure(self.with_template_defaults(base)?, evaluated.before.get_or_insert_default()));
        }
        if !evaluated.scores.answers().is_empty() {
            evaluated.write_answers(&path)?;
            let which = if outcome.is_ok() { "" } else { " so far" };
            frontend.note(&format!("the answers{which} are in {}", path.display()));
        }
        outcome.map(|()| evaluated)
    }

    /// It replaces nothing but earlier answers, and those only if it is given.
    fn answers_path(&self, source: DataSource) -> Result<PathBuf> {
        let Some(path) = &self.out else {
            let mut names =
                ["answers.jsonl".into()].into_iter().chain((2..).map(|number| format!("answers-{number}.jsonl")));
            return Ok(names.find(|name| Path::new(name).symlink_metadata().is_err()).unwrap_or_default().into());
        };
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        require!(in path, folder.is_none_or(Path::is_dir), "there is no such folder to write in");
        require!(in path, !path.is_dir(), "this is a folder; give {OUT} a file");
        let is_it = |other: &PathBuf| path.exists() && other.canonicalize().ok() == path.canonicalize().ok();
        let is_the_data = matches!(source, DataSource::Files(files) if files.paths().iter().any(is_it));
        require!(in path, !is_the_data, "{OUT} cannot be {DATA}, which it would replace");
        require!(in path, !path.is_file() || holds_answers(path), "it exists, and is no file of answers; choose another {OUT}");
        Ok(path.clone())
    }
}

/// An empty file counts too.
fn holds_answers(path: &Path) -> bool {
    let Ok(file) = std::fs::File::open(path) else { return false };
    let first = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter::<Value>().next();
    first.is_none_or(|line| line.is_ok_and(|line| line.get("completion").and(line.get("exact_match")).is_some()))
}

/// Those that `session` can answer. The others are counted.
fn answerable(
    mut questions: Vec<Question>,
    session: &Session,
    options: &ReplyOptions,
    frontend: &dyn Frontend,
) -> Result<Vec<Question>> {
    let mut causes = Vec::new();
    questions.retain(|question| {
        let checked = session.check_prompt(&question.prompt, options);
        checked.map_err(|error| causes.push(format!("{}: {error}", question.location))).is_ok()
    });
    if let Some(first) = causes.first() {
        require!(!questions.is_empty(), "no example can be answered; {first}");
        frontend.note(&format!("skipped {} examples that cannot be answered, such as {first}", causes.len()));
    }
    Ok(questions)
}

impl Scores {
    fn describe(&self) -> Value {
        let mut object = json!({});
        if let Some(evaluation) = &self.evaluation {
            object =
                json!({ "loss": evaluation.loss, "perplexity": evaluation.perplexity(), "tokens": evaluation.tokens });
            if let Some(share) = evaluation.pair_accuracy {
                object["pair_accuracy"] = json!(share);
            }
        }
        if let Some(judgement) = &self.judgement {
            object["examples"] = json!(judgement.answers.len());
            object["exact_match"] = json!(judgement.exact_match());
            object["reward"] = json!(judgement.reward());
        }
        object
    }

    fn answers(&self) -> &[Judged] {
        self.judgement.as_ref().map_or(&[], |judgement| &judgement.answers)
    }
}

impl Evaluated {
    /// As JSON.
    pub fn describe(&self) -> Value {
        let mut object = self.scores.describe();
        if let Some(before) = &self.before {
            object["before"] = before.describe();
        }
        if let Some(path) = &self.answers {
            object["answers"] = json!(path.to_string_lossy());
        }
        object
    }

    fn write_answers(&self, path: &Path) -> Result<()> {
        let describe = |judged: &Judged| json!({ "completion": judged.sample.completion, "exact_match": judged.is_exact, "reward": judged.reward });
        io::write_atomically(path, |file| {
            for (place, judged) in self.scores.answers().iter().enumerate() {
                let question = &judged.sample.question;
                let mut line = json!({ "prompt": question.prompt.as_json(), "answer": question.answer });
                for (name, value) in describe(judged).as_object().into_iter().flatten() {
                    line[name] = value.clone();
                }
                if let Some(before) = self.before.as_ref().and_then(|before| before.answers().get(place)) {
                    line["before"] = describe(before);
                }
                writeln!(file, "{line}")?;
            }
            Ok(())
        })
    }
}
