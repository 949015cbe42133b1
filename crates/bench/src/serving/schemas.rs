//! The same prompts, answered as free text and under schemas that leave less and less to the model.

use serde_json::{Map, Value, json};

use super::job::Job;

/// Each row's name and jobs.
pub fn rows(jobs: &[Job]) -> [(&'static str, Vec<Job>); 4] {
    let text = json!({"type": "string", "maxLength": 80});
    let flags = ["is_documented", "has_unit_tests", "raises_an_exception", "needs_a_second_review"];
    let findings = [
        ("name", text.clone()),
        ("line", json!({"type": "integer", "minimum": 1, "maximum": 999})),
        ("summary", text),
    ];
    let schemas = [
        ("schemas-none", None),
        ("schemas-string", Some(json!({"type": "string", "minLength": 9999}))),
        ("schemas-records", Some(records(findings))),
        ("schemas-fixed", Some(records(flags.map(|flag| (flag, json!({"type": "boolean"})))))),
    ];
    schemas.map(|(name, schema)| {
        let job = |job: &Job| {
            let mut job = job.clone();
            // Sampling keeps a small model from a loop, which would be drafted.
            job.settings = json!({"temperature": 1, "seed": 1, "cache_salt": name});
            if let Some(schema) = &schema {
                let format = json!({"name": "answer", "schema": schema});
                job.settings["response_format"] =
                    json!({"type": "json_schema", "json_schema": format});
            }
            job
        };
        (name, jobs.iter().map(job).collect())
    })
}

/// A list that is longer than any answer of the benchmark.
fn records<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let properties: Map<String, Value> =
        fields.into_iter().map(|(key, schema)| (key.into(), schema)).collect();
    let required: Vec<&String> = properties.keys().collect();
    let record = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    json!({"type": "array", "items": record, "minItems": 50})
}
