//! Ranks sentences by how close they are in meaning to the first.
//!
//! `cargo run --release -p similarity -- [QUERY SENTENCE...]`

use scull::{Model, Options, Tensor};
use tokenizers::{Result, Tokenizer, TruncationParams};

const REPOSITORY: &str = "hf://Xenova/all-MiniLM-L6-v2";

const SAMPLE: [&str; 5] = [
    "How do I get my cat to stop scratching the sofa?",
    "The central bank left interest rates unchanged.",
    "Leather couches are easy to wipe clean.",
    "Give your kitten a post to claw, and it will leave the furniture alone.",
    "Dogs need a walk at least twice a day.",
];

fn main() -> Result<()> {
    let mut sentences: Vec<String> = std::env::args().skip(1).collect();
    match sentences.len() {
        0 => sentences.extend(SAMPLE.map(String::from)),
        1 => return Err("give a query and at least one sentence to compare it with".into()),
        _ => {}
    }
    let model = Model::load(format!("{REPOSITORY}/onnx/model.onnx"), &Options::new())?;
    let mut tokenizer = Tokenizer::from_file(scull::download(&format!("{REPOSITORY}/tokenizer.json"))?)?;
    // Scull takes any length, so nothing is padded. The model has 512 positions.
    tokenizer.with_padding(None).with_truncation(Some(TruncationParams { max_length: 512, ..Default::default() }))?;

    let query = embed(&model, &tokenizer, &sentences[0])?;
    let mut ranking = Vec::new();
    for sentence in &sentences[1..] {
        let embedding = embed(&model, &tokenizer, sentence)?;
        ranking.push((query.iter().zip(embedding).map(|(a, b)| a * b).sum::<f32>(), sentence));
    }
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{}", sentences[0]);
    for (cosine, sentence) in ranking {
        println!("{cosine:6.2}  {sentence}");
    }
    Ok(())
}

/// The mean of the tokens' embeddings, scaled to length 1.
fn embed(model: &Model, tokenizer: &Tokenizer, sentence: &str) -> Result<Vec<f32>> {
    let tokens = tokenizer.encode(sentence, true)?;
    let row =
        |values: &[u32]| Tensor::new(&[1, values.len()], &values.iter().map(|&v| i64::from(v)).collect::<Vec<_>>());
    let outputs = model.run(&[
        ("input_ids", &row(tokens.get_ids())?),
        ("attention_mask", &row(tokens.get_attention_mask())?),
        ("token_type_ids", &row(tokens.get_type_ids())?),
    ])?;
    let width = outputs[0].shape()[2];
    let mut sum = vec![0f32; width];
    for token in outputs[0].as_slice::<f32>()?.chunks(width) {
        sum.iter_mut().zip(token).for_each(|(total, value)| *total += value);
    }
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    Ok(sum.iter().map(|value| value / length).collect())
}
