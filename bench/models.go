//go:build linux

package main

import "maps"

// A config is a config.json. The family's defaults stand for the keys that it leaves out.
type config map[string]any

func (c config) with(changes config) config {
	changed := maps.Clone(c)
	maps.Copy(changed, changes)
	return changed
}

func (c config) withLayers(n int) config { return c.with(config{"num_hidden_layers": n}) }

// Each model is a few layers of a published one, at their real shapes.
var (
	// Two layers of Qwen3-30B-A3B.
	qwen3 = config{
		"model_type": "qwen3_moe", "architectures": []string{"Qwen3MoeForCausalLM"}, "dtype": "bfloat16",
		"num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 151936,
		"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
		"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
	}
	// One layer of it and part of its vocabulary, which make 10 GB with their training state.
	qwen3Short = qwen3.with(config{"num_hidden_layers": 1, "vocab_size": 32768})
	// Three layers of it and a small vocabulary, so that nearly all of it can be quantised.
	qwen3Experts = qwen3.with(config{"num_hidden_layers": 3, "vocab_size": 4096})
	// Two layers of Qwen1.5-MoE-A2.7B, which nanotron can hold.
	qwen2 = config{
		"model_type": "qwen2_moe", "dtype": "bfloat16",
		"num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 151936,
		"num_attention_heads": 16, "num_key_value_heads": 16,
		"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
	}
	// Two layers of gpt-oss-20b. This and the next have a small vocabulary, so that embeddings,
	// which are only copied, do not hide the cost of the experts.
	gptOSS = config{
		"model_type": "gpt_oss", "dtype": "bfloat16",
		"num_hidden_layers": 2, "hidden_size": 2880, "vocab_size": 4096,
		"num_local_experts": 32, "intermediate_size": 2880,
	}
	// One dense layer of DeepSeek-V3, and one of experts.
	deepseekV3 = config{
		"model_type": "deepseek_v3", "dtype": "bfloat16",
		"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "hidden_size": 7168, "vocab_size": 129280,
		"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "intermediate_size": 18432,
		"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "moe_intermediate_size": 2048,
	}
	// Eight layers of Qwen3.5-35B-A3B, of which six are delta nets.
	qwen35 = config{
		"model_type": "qwen3_5_moe_text", "dtype": "bfloat16",
		"num_hidden_layers": 8, "hidden_size": 2048, "vocab_size": 248320, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
		"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
	}
	// One layer of Llama 4 Scout. With 128 experts it is one of Maverick.
	scout = config{
		"model_type": "llama4_text", "dtype": "bfloat16",
		"num_hidden_layers": 1, "hidden_size": 5120, "vocab_size": 4096,
		"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128,
		"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size": 8192,
	}
)

// shrunk returns a model of a few megabytes that fits the same grids.
func (c config) shrunk() config {
	small := c.with(config{"hidden_size": 128, "vocab_size": 1000})
	for key, value := range (config{
		"num_experts": 8, "num_local_experts": 8, "n_routed_experts": 32, "head_dim": 16,
		"q_lora_rank": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
		"intermediate_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
	}) {
		if _, ok := small[key]; ok {
			small[key] = value
		}
	}
	if small["model_type"] == "deepseek_v3" {
		small["num_attention_heads"], small["num_key_value_heads"] = 4, 4
	}
	return small.atMost(2)
}

func (c config) atMost(layers int) config {
	return c.withLayers(min(layers, c["num_hidden_layers"].(int)))
}
