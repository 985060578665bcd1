package fsdp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// torchtitan stores Qwen3 and DeepSeek-V3 with Hugging Face's rows under names of its own, which it
// changed after 0.2.2. Its Llama orders the rows of q and k differently, and is refused.

const titanEmbedding = "tok_embeddings.weight"

var titanOuterNames = map[string]string{
	titanEmbedding: "model.embed_tokens.weight", "norm.weight": "model.norm.weight",
	"output.weight": "lm_head.weight", "lm_head.weight": "lm_head.weight",
}

// titanModules gives Hugging Face's name for each module of a layer that has a weight.
var titanModules = map[string]string{
	"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
	"attention.wq": "self_attn.q_proj", "attention.qkv_linear.wq": "self_attn.q_proj",
	"attention.wk": "self_attn.k_proj", "attention.qkv_linear.wk": "self_attn.k_proj",
	"attention.wv": "self_attn.v_proj", "attention.qkv_linear.wv": "self_attn.v_proj",
	"attention.wo":     "self_attn.o_proj",
	"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm",
	"attention.wq_a": "self_attn.q_a_proj", "attention.wq_b": "self_attn.q_b_proj",
	"attention.wkv_a": "self_attn.kv_a_proj_with_mqa", "attention.kv_norm": "self_attn.kv_a_layernorm", "attention.wkv_b": "self_attn.kv_b_proj",
	"feed_forward.w1": "mlp.gate_proj", "feed_forward.w3": "mlp.up_proj", "feed_forward.w2": "mlp.down_proj",
	"moe.shared_experts.w1": "mlp.shared_experts.gate_proj",
	"moe.shared_experts.w3": "mlp.shared_experts.up_proj",
	"moe.shared_experts.w2": "mlp.shared_experts.down_proj",
	"moe.router.gate":       "mlp.gate",
}

// titanExperts gives the matrix of which each stack [experts, out, in] is made.
var titanExperts = map[string]string{
	"moe.experts.w1": "gate_proj", "moe.routed_experts.inner_experts.w1_EFD": "gate_proj",
	"moe.experts.w3": "up_proj", "moe.routed_experts.inner_experts.w3_EFD": "up_proj",
	"moe.experts.w2": "down_proj", "moe.routed_experts.inner_experts.w2_EDF": "down_proj",
}

var (
	titanLayer  = regexp.MustCompile(`^(layers\.\d+\.)(.*)$`)
	titanBias   = regexp.MustCompile(`\.moe\.expert_bias(_E)?$`)
	titanBuffer = regexp.MustCompile(`(^|\.)(freqs_cis|rope_cache|tokens_per_expert(_E)?)$`)
)

func (s *stateDict) fromTitan() error {
	latent := s.tensors["layers.0.attention.wkv_a.weight"] != nil
	if err := s.checkTitanFamily(latent); err != nil {
		return err
	}
	var placements []shard.Placement
	experts := 0
	for _, name := range s.names() {
		switch shape := s.tensors[name].Shape(); {
		case titanBuffer.MatchString(name):
			s.omit(omit.RecomputedBuffer, name)
		case titanBias.MatchString(name) && !latent:
			if err := s.dropExpertBias(name); err != nil {
				return err
			}
		default:
			if len(shape) == 3 {
				if experts += shape[0]; experts > 3*model.MaxExperts {
					return fmt.Errorf("has more than %d experts in all", model.MaxExperts)
				}
			}
			expr, ok := titanExpr(name, shape, latent)
			if !ok {
				return fmt.Errorf("%.200s, of shape %v, is no tensor of torchtitan's Qwen3 or DeepSeek-V3; use its convert_to_hf.py", name, shape)
			}
			placements = append(placements, shard.Placement{Name: name, Expr: expr})
		}
	}
	var binder shard.Binder
	if err := binder.Bind("torchtitan's names", s.tensors, placements); err != nil {
		return err
	}
	values, err := binder.Values()
	if err != nil {
		return err
	}
	clear(s.tensors)
	for name, value := range values {
		s.tensors[name] = value.(*shard.Stored)
	}
	return nil
}

// checkTitanFamily refuses a model whose rows may not be in Hugging Face's order.
func (s *stateDict) checkTitanFamily(latent bool) error {
	if !latent && s.tensors["layers.0.attention.q_norm.weight"] == nil {
		return errors.New("has torchtitan's names, but is neither Qwen3 nor DeepSeek-V3, which are the two that can be read; use its convert_to_hf.py")
	}
	if s.config == nil {
		return nil
	}
	if interleaved, _ := s.config.Get("rope_interleave"); latent && interleaved == false {
		return errors.New("torchtitan rotates adjacent channels, but the config says rope_interleave: false; give one that says true")
	}
	if family := s.config.Family(); !latent && !strings.HasPrefix(family, "qwen3") {
		return fmt.Errorf("is torchtitan's Qwen3, but the config is of the family %q; give this model's own with --config", family)
	}
	return nil
}

// titanExpr states what a tensor holds, in Hugging Face's names.
func titanExpr(name string, shape tensor.Shape, latent bool) (shard.Expr, bool) {
	match := titanLayer.FindStringSubmatch(name)
	if match == nil {
		return shard.Param(titanOuterNames[name], shape), titanOuterNames[name] != ""
	}
	layer, rest := "model."+match[1], match[2]
	if matrix := titanExperts[rest]; matrix != "" && len(shape) == 3 && shape[0] > 0 {
		stack := make([]shard.Expr, shape[0])
		for expert := range stack {
			stack[expert] = shard.Param(fmt.Sprintf("%smlp.experts.%d.%s.weight", layer, expert, matrix), shape[1:])
		}
		return shard.Stack(stack...), true
	}
	switch {
	case titanBias.MatchString(name):
		return shard.Param(layer+"mlp.gate.e_score_correction_bias", shape), true
	case latent && rest == "attention.q_norm.weight":
		return shard.Param(layer+"self_attn.q_a_layernorm.weight", shape), true
	}
	module, isWeight := strings.CutSuffix(rest, ".weight")
	return shard.Param(layer+titanModules[module]+".weight", shape), isWeight && titanModules[module] != ""
}

// dropExpertBias leaves out the bias with which torchtitan balances Qwen3's experts. Only zeros change nothing.
func (s *stateDict) dropExpertBias(name string) error {
	if shape := s.tensors[name].Shape(); shape.Elements() > model.MaxExperts {
		return fmt.Errorf("%s has shape %v; want one value for each expert", name, shape)
	}
	bias, err := shard.Load(s.tensors[name], tensor.F32)
	if err != nil {
		return err
	}
	if s.lossy == "" && !allZero(bias.Data) {
		s.lossy = "torchtitan trained an expert bias (" + name + " is not zero) that Qwen3's published form lacks, so the export is lossy: tokens would go to other experts"
	}
	s.omit("expert bias that the family lacks", name)
	return nil
}

func allZero(floats []byte) bool {
	for word := range slices.Chunk(floats, 4) {
		if math.Float32frombits(binary.LittleEndian.Uint32(word)) != 0 {
			return false
		}
	}
	return true
}
