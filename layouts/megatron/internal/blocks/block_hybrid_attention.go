package blocks

import (
	"cmp"
	"errors"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// Only Megatron-Bridge builds hybrid attention, with one model provider for MiMo-V2 and one for Gemma 4.
// The args are those providers' settings, and have no flags.
func init() {
	register(model.HybridAttentionBlock, &kind{
		keys: mimoKey + " full_attn_num_query_groups swa_num_query_groups " +
			GemmaKey + " num_global_key_value_heads global_rotary_percent attention_k_eq_v interleaved_attn_pattern",
		read: readHybrid, readMTP: readMiMoMTP, needsTE: true,
		describe: describeHybrid, alike: hybridAlike, check: checkHybrid, gaps: hybridGaps, splits: hybridSplits,
		place: placeHybrid,
	})
	args.MapWith(mimoKey, "attention_value_scale")
	args.MapWith(GemmaKey, "softmax_scale final_logit_softcapping")
}

// Each of these keys marks the args of one provider.
const (
	mimoKey  = "hybrid_attention_pattern"
	GemmaKey = "global_head_dim"
)

func (a *Reader) isHybrid() bool { return a.Has(mimoKey) || a.Has(GemmaKey) }

// IsGemma reports whether Bridge's provider for Gemma 4 builds the model.
func (arch *Architecture) IsGemma() bool { return arch.Layers[0].Sandwich }

// IsMiMo reports whether Bridge's provider for MiMo-V2 builds the model.
func (arch *Architecture) IsMiMo() bool { return arch.Attention.IsHybrid() && !arch.IsGemma() }

func placeHybrid(p *placer, b model.Block) {
	a, module := &p.settings().Attention, "self_attention."
	if p.Dist && p.settings().Sandwich { // the two types have other shapes, so each is stacked apart
		module = cond.Pick(a.Window > 0, "self_attention_sliding.", "self_attention_global.")
	}
	p.replicate("layer_scalar", model.LayerScale)
	p.norm(b.Norm, "input_layernorm", module+"linear_qkv", true)
	p.attentionOutput(module)
	p.replicate(module+"linear_proj.post_layernorm.weight", model.PostAttentionNorm)
	var value shard.Expr
	switch key := p.param(model.Key); {
	case !a.Hybrid.ValueFromKey:
		value = p.param(model.Value)
	case p.Stored == nil:
		value = key // as Bridge fills these rows
	default:
		value = shard.Zeros(key.Shape()) // No forward pass reads them, so training leaves them behind.
	}
	p.add(module+"linear_qkv.weight", p.byKeyHead(a, p.param(model.Query), p.param(model.Key), value))
	p.replicate(module+"q_layernorm.weight", model.QueryNorm)
	p.replicate(module+"k_layernorm.weight", model.KeyNorm)
}

func readHybrid(a *Reader, spec *model.Spec) {
	if !a.isHybrid() {
		return
	}
	windowed, global := a.hybridTypes()
	hasWindow := a.Pattern(mimoKey, len(spec.Layers), false, func(int, int) bool { return false })
	if a.Has(GemmaKey) {
		hasWindow = a.gemmaPattern(len(spec.Layers))
	}
	for i := range spec.Layers {
		spec.Layers[i].Attention = cond.Pick(hasWindow[i], windowed, global)
	}
}

// hybridTypes returns the attention of the layers with a window, and of the others.
func (a *Reader) hybridTypes() (windowed, global model.Attention) {
	for _, key := range []string{"use_rope_scaling", "rotary_seq_len_interpolation_factor", "add_qkv_bias", "add_bias_linear", "attention_output_gate", "qk_l2_norm", "no_rope_freq"} {
		if a.On(key) {
			a.Reject(key, "None or False with hybrid attention")
		}
	}
	if a.Text("position_embedding_type", "rope") != "rope" {
		a.Reject("position_embedding_type", "rope with hybrid attention")
	}
	windowed = model.Attention{Heads: a.Need("num_attention_heads", args.MaxHeads), HeadDim: a.Need("kv_channels", args.MaxSize)}
	windowed.QKNorm, windowed.Rope.Interleaved = cond.Pick(a.On("qk_layernorm"), model.QKNormPerHead, ""), a.On("rotary_interleaved")
	if a.Has(GemmaKey) {
		global = a.gemmaTypes(&windowed)
	} else {
		windowed.Rope.Dim = int(float64(windowed.HeadDim) * min(a.Number("rotary_percent", 1), 1))
		windowed.Hybrid = model.Hybrid{ValueDim: a.Need("v_head_dim", args.MaxSize), ValueScale: a.Number("attention_value_scale", 1)}
		global, windowed.Sinks = windowed, true
		windowed.KVHeads, global.KVHeads = a.Need("swa_num_query_groups", args.MaxHeads), a.Need("full_attn_num_query_groups", args.MaxHeads)
	}
	windowed.Window = a.Need("window_size", args.MaxLength)
	bases, _ := pickle.AsSlice(a.Values["rotary_base"])
	for i, rope := range []*model.Rope{&windowed.Rope, &global.Rope} {
		if len(bases) == 2 {
			rope.Theta, _ = pickle.AsFloat(bases[i])
		}
		if !(rope.Theta > 0) {
			a.Reject("rotary_base", "two numbers: for the layers with a window, and for the others")
		}
	}
	return windowed, global
}

// readMiMoMTP makes an MTP layer dense and windowed.
func readMiMoMTP(a *Reader, layer *model.Layer, _ int) {
	if a.Has(mimoKey) {
		layer.Attention, _ = a.hybridTypes()
		layer.Dense, layer.MoE = a.Need("ffn_hidden_size", args.MaxSize), model.MoE{}
	}
}

// hybridTypes returns the first attention with a window, and the first without. One stands in for the other if it must.
func (arch *Architecture) hybridTypes() (windowed, global model.Attention) {
	for _, layer := range AllLayers(arch.Spec) {
		if layer.Attention.Window > 0 {
			windowed = cmp.Or(windowed, layer.Attention)
		} else {
			global = cmp.Or(global, layer.Attention)
		}
	}
	return cmp.Or(windowed, global), cmp.Or(global, windowed)
}

func describeHybrid(arch *Architecture, s *args.Settings) {
	windowed, global := arch.hybridTypes()
	s.Add("num_attention_heads", windowed.Heads)
	s.Add("group_query_attention", true)
	s.Add("num_query_groups", cond.Pick(arch.IsGemma(), windowed, global).KVHeads)
	s.Add("kv_channels", windowed.HeadDim)
	s.Add("qk_layernorm", windowed.QKNorm == model.QKNormPerHead)
	s.Add("position_embedding_type", "rope")
	s.Add("rotary_interleaved", windowed.Rope.Interleaved)
	s.Record("rotary_base", &pickle.List{Items: []any{windowed.Rope.Theta, global.Rope.Theta}})
	s.Record("window_size", max(windowed.Window, 1))
	if arch.IsGemma() {
		arch.describeGemmaAttention(s, &global)
		return
	}
	s.Record(mimoKey, arch.marks(func(l *model.Layer) bool { return l.Attention.Window > 0 }))
	s.AddUnless("rotary_percent", rotaryPercent(windowed.Rope.Dim, windowed.HeadDim), 1.0)
	s.Record("full_attn_num_query_groups", global.KVHeads)
	s.Record("swa_num_query_groups", windowed.KVHeads)
	s.Record("v_head_dim", windowed.ValueDim())
	s.Record("attention_value_scale", args.If(windowed.Hybrid.ValueScale != 1, windowed.Hybrid.ValueScale))
}

func hybridAlike(arch *Architecture, layer *model.Layer) bool {
	windowed, global := arch.hybridTypes()
	return (layer.Attention == windowed || layer.Attention == global) && layer.Sandwich == arch.IsGemma()
}

func checkHybrid(arch *Architecture) error {
	if slices.ContainsFunc(AllLayers(arch.Spec), func(l *model.Layer) bool { return !l.Attention.IsHybrid() }) {
		return errors.New("only some of its layers have hybrid attention")
	}
	return checkAttention(arch)
}

func hybridGaps(arch *Architecture) []gap {
	return []gap{{"", true, "only Megatron-Bridge can build this model, with its provider for " + cond.Pick(arch.IsGemma(), "Gemma 4", "MiMo-V2") +
		"; " + arch.Framework.Name + " has no flags for its attention"}}
}

func hybridSplits(arch *Architecture, _ Dialect, tp int) []split {
	windowed, global := arch.hybridTypes()
	splits := []split{{windowed.Heads, "attention heads"}}
	for _, a := range []model.Attention{windowed, global} {
		sharesHead := arch.IsGemma() && tp > 0 && tp%a.KVHeads == 0
		splits = append(splits, split{cond.Pick(sharesHead, 0, a.KVHeads), "key-value heads"},
			split{a.QueryRows() + a.KVHeads*(a.HeadDim+a.ValueDim()), "rows of linear_qkv"})
	}
	return splits
}
