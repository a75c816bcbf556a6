//! The names that transformers has for a GGUF file's tensors.

/// What each rotary frequency is divided by, which is how Llama 3's stretching is stored.
pub const DIVISORS: &str = "rope_freqs.weight";

const OUTER_MODULES: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_MODULES: [(&str, &str); 40] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    // These have no name in transformers, and are split or joined once the sizes of heads are known.
    ("attn_k_b", "attn_k_b"),
    ("attn_v_b", "attn_v_b"),
    ("attn_qkv_gate", "attn_qkv_gate"),
    ("ssm_beta_alpha", "ssm_beta_alpha"),
];

fn usual_module(among: &[(&str, &'static str)], module: &str) -> Option<&'static str> {
    among.iter().find(|(own, _)| *own == module).map(|(_, usual)| *usual)
}

/// A tensor's name in transformers, if it has a place in the forward pass.
pub fn usual_name(name: &str) -> Option<String> {
    let parts = Vec::from_iter(name.split('.'));
    let in_layer = match parts[..] {
        ["blk", _, "attn_sinks", "weight"] => "self_attn.sinks".into(),
        ["blk", _, "exp_probs_b", "bias"] => "mlp.gate.e_score_correction_bias".into(),
        ["blk", _, "ssm_a"] => "linear_attn.A_log".into(),
        ["blk", _, "ssm_dt", "bias"] => "linear_attn.dt_bias".into(),
        ["blk", _, "nextn", module, leaf] => format!("{module}.{leaf}"),
        ["blk", _, module, leaf] => format!("{}.{leaf}", usual_module(&LAYER_MODULES, module)?),
        // The first conversions of Mixtral have a tensor for each expert.
        ["blk", _, module @ ("ffn_gate" | "ffn_up" | "ffn_down"), expert, leaf] => {
            format!("mlp.experts.{expert}.{}_proj.{leaf}", &module[4..])
        }
        _ if name == DIVISORS => return Some(name.into()),
        [module, "weight"] => {
            return Some(format!("{}.weight", usual_module(&OUTER_MODULES, module)?));
        }
        _ => return None,
    };
    Some(format!("model.layers.{}.{in_layer}", parts[1]))
}
