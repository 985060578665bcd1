package endtoend

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

// The fixtures have the configs and tensor headers that transformers saved, and zeros for weights.
func TestRefusalNamesTheNearestFamily(t *testing.T) {
	for name, want := range map[string][]string{
		"afmoe":          {"is exaone_moe", "no place for mlp.expert_bias", "self_attn.gate_proj.weight", "mup_enabled"},
		"granitemoe":     {"is mixtral", "block_sparse_moe.input_linear.weight", "needs block_sparse_moe.experts.N.w1.weight", "residual_multiplier"},
		"hunyuan_v1_moe": {"nearest known family is", "self_attn.query_layernorm.weight", "rope_scaling.alpha"},
		"kimi_linear":    {"nearest known family is", "linear_attn_config"},
		"mistral4":       {"is deepseek_v", "rope_parameters.llama_4_scaling_beta"},
		"phimoe":         {"is mixtral", "input_layernorm.bias", "lm_head_bias"},
	} {
		_, _, err := tryConvert(t, fixtures.Path(t, "unknown/"+name), to("megatron", noGrid))
		wantKind(t, err, model.ErrUnknownFamily)
		must.Fail(t, err, want...)
	}
}
