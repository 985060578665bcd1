package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// Latent attention shares the heads, windows, sinks and output projection that are here.
func init() {
	register(model.AttentionBlock, &kind{
		keys: `num_attention_heads group_query_attention num_query_groups kv_channels add_qkv_bias qk_layernorm qk_l2_norm
			softmax_type window_size window_attn_skip_freq sliding_window no_rope_freq rotary_percent attention_output_gate`,
		read: readAttention, usual: true, complete: completeAttention,
		describe: describeAttention, alike: attentionAlike, check: checkAttention, gaps: attentionGaps, splits: attentionSplits,
		place: placeAttention,
	})
}

func placeAttention(p *placer, b model.Block) {
	a, module := &p.settings().Attention, "self_attention"+p.suffix(b)+"."
	p.norm(b.Norm, "input_layernorm"+p.suffix(b), module+"linear_qkv", p.TE)
	p.attentionOutput(module)
	p.add(module+"linear_qkv.weight", p.qkv(a, model.Query, model.Key, model.Value))
	if a.QKVBias {
		p.add(module+"linear_qkv.bias", p.qkv(a, model.QueryBias, model.KeyBias, model.ValueBias))
	}
	p.headNorm(module+"q_layernorm.weight", model.QueryNorm, a.Heads)
	p.headNorm(module+"k_layernorm.weight", model.KeyNorm, a.KVHeads)
}

// headNorm places a norm of queries or keys. Where it spans all heads, Megatron-Bridge's class for OLMoE keeps
// it whole, and its class for MiniMax-M2, which a sigmoid router tells apart, gives each rank its own heads'.
func (p *placer) headNorm(name string, role model.Role, heads int) {
	layer := p.settings()
	split := layer.Attention.QKNorm == model.QKNormAllHeads && layer.MoE.Router.Sigmoid
	if layer.Attention.QKNorm == model.QKNormAllHeads && p.found(name) {
		split = p.Stored[p.prefix+name].Shape().Elements() < p.param(role).Shape().Elements()
	}
	if parts := min(heads, p.Dense.Of); split {
		p.add(name, Share{p.Dense.Index * parts / p.Dense.Of, parts}.rows(p.param(role)))
	} else {
		p.replicate(name, role)
	}
}

func (p *placer) attentionOutput(module string) {
	if p.has(model.Sinks) {
		p.add(module+"core_attention.softmax_offset", p.Dense.rows(p.param(model.Sinks)))
	}
	p.add(module+"linear_proj.weight", p.Dense.columns(p.param(model.Output)))
	p.replicate(module+"linear_proj.bias", model.OutputBias)
}

// qkv lists for each key head its query heads, their gates if they have any, its key and its value. The ranks
// cut that list evenly, even inside a group.
func (p *placer) qkv(a *model.Attention, query, key, value model.Role) shard.Expr {
	matrices := []shard.Expr{p.param(query), p.param(key), p.param(value)}
	if a.Gated {
		var halves [2][]shard.Expr
		for i := range 2 * a.Heads {
			halves[i%2] = append(halves[i%2], Share{i, 2 * a.Heads}.rows(matrices[0]))
		}
		matrices = slices.Replace(matrices, 0, 1, shard.Concat(0, halves[0]...), shard.Concat(0, halves[1]...))
	}
	return p.byKeyHead(a, matrices...)
}

func (p *placer) byKeyHead(a *model.Attention, matrices ...shard.Expr) shard.Expr {
	var parts []shard.Expr
	for group := range a.KVHeads {
		for _, matrix := range matrices {
			parts = append(parts, Share{group, a.KVHeads}.rows(matrix))
		}
	}
	return p.Dense.rows(shard.Concat(0, parts...))
}

func attentionSplits(arch *Architecture, _ Dialect, tp int) []split {
	a := &arch.Attention
	sharesHead := !arch.Framework.NeedsKVHeadPerRank && tp%a.KVHeads == 0
	return []split{
		{a.Heads, "attention heads"},
		{cond.Pick(sharesHead, 0, a.KVHeads), "key-value heads"},
		{a.QueryRows() + 2*a.KVHeads*a.HeadDim, "rows of linear_qkv"},
	}
}

func readAttention(a *Reader, spec *model.Spec) {
	if a.On("multi_latent_attention") || a.isHybrid() {
		return
	}
	at := a.heads()
	heads := at.Heads
	if a.On("group_query_attention") {
		at.KVHeads = a.Size("num_query_groups", heads, heads)
	}
	if heads%at.KVHeads != 0 {
		a.Reject("num_query_groups", "a divisor of num_attention_heads")
	}
	at.HeadDim = a.Size("kv_channels", spec.Hidden/heads, args.MaxSize)
	if a.Text("position_embedding_type", "") != "none" {
		at.Rope = a.rope(int(float64(at.HeadDim) * min(a.Number("rotary_percent", 1), 1)))
	}
	at.OutBias = a.On("add_bias_linear")
	at.QKVBias = at.OutBias || a.On("add_qkv_bias")
	if a.On("qk_layernorm") {
		at.QKNorm = model.QKNormPerHead
		if shape := a.Shape(".q_layernorm.weight"); len(shape) > 0 && shape[len(shape)-1] > at.HeadDim {
			at.QKNorm = model.QKNormAllHeads
		}
	}
	a.giveAttention(spec, at)
}

func (a *Reader) heads() model.Attention {
	heads := a.Need("num_attention_heads", args.MaxHeads)
	at := model.Attention{Heads: heads, KVHeads: heads, Window: a.window(), Gated: a.On("attention_output_gate")}
	switch a.Text("softmax_type", "vanilla") {
	case "vanilla":
	case "learnable":
		at.Sinks = true
	default:
		a.Reject("softmax_type", "vanilla or learnable")
	}
	return at
}

// giveAttention gives attention to the layers that have no mixer yet, as the args' patterns vary it.
func (a *Reader) giveAttention(spec *model.Spec, attention model.Attention) {
	count := len(spec.Layers)
	noRope := a.Pattern("no_rope_freq", count, false, func(layer, period int) bool { return (layer+1)%period == 0 })
	windowed := a.Pattern("window_attn_skip_freq", count, true, func(layer, period int) bool { return (layer+1)%period != 0 })
	for i := range spec.Layers {
		layer := &spec.Layers[i]
		if slices.ContainsFunc(layer.Blocks(), model.Block.IsMixer) {
			continue
		}
		layer.Attention = attention
		if !windowed[i] {
			layer.Attention.Window = 0
		}
		if noRope[i] {
			layer.Attention.Rope = model.Rope{}
		} else if a.On("qk_l2_norm") {
			layer.Attention.QKNorm = model.QKNormWeightless
		}
	}
}

// window counts the token itself, which Megatron's (left, right) does not.
func (a *Reader) window() int {
	if !a.On("window_size") {
		if a.On("sliding_window") && a.Origin != args.OfConfig { // a fork's flag
			a.Reject("sliding_window", "None; moeckpt reads a window from window_size only")
		}
		return 0
	}
	sides, _ := pickle.AsInts(a.Values["window_size"])
	if len(sides) != 2 || sides[0] < -1 || sides[0] > args.MaxLength || sides[1] != 0 {
		a.Reject("window_size", "(n, 0)")
		return 0
	}
	return sides[0] + 1
}

func completeAttention(r *Reader, layer *model.Layer, i int, config *Architecture) {
	a, hint := &layer.Attention, similarAttention(config.Spec, i, &layer.Attention)
	a.Chunk, a.Temperature, a.ClipQKV = hint.Chunk, hint.Temperature, hint.ClipQKV
	if !r.On("window_size") && !r.AsConfig {
		a.Window = hint.Window
		if length, _ := r.Values["seq_length"].(int); a.Window > 0 && length > a.Window {
			r.Warnf("the checkpoint was run with no attention window on %d tokens; keeping the config's sliding_window of %d", length, a.Window)
		}
	}
	// A rank with one head has a norm of one head's width either way.
	if (a.Heads == 1 || a.Heads == r.Size("tensor_model_parallel_size", 1, args.MaxSize)) && a.QKNorm == model.QKNormPerHead && hint.QKNorm == model.QKNormAllHeads {
		a.QKNorm = hint.QKNorm
	}
	r.completeRope(a, hint.Rope)
}

// similarAttention returns that of the config's layer i. If only one of the two has RoPE, it looks at the next layers.
func similarAttention(config *model.Spec, i int, a *model.Attention) *model.Attention {
	layers := AllLayers(config)
	for _, layer := range slices.Concat(layers[i%len(layers):], layers) {
		if layer.Attention.Heads > 0 && (layer.Attention.Rope.Dim > 0) == (a.Rope.Dim > 0) {
			return &layer.Attention
		}
	}
	return &model.Attention{}
}

func describeAttention(arch *Architecture, s *args.Settings) {
	arch.describeHeads(s, func(a *model.Attention) {
		s.Add("num_query_groups", a.KVHeads)
		s.Add("kv_channels", a.HeadDim)
	})
}

// describeHeads says what both kinds of attention have, around the sizes of one of them.
func (arch *Architecture) describeHeads(s *args.Settings, sizes func(a *model.Attention)) {
	a := &arch.Attention
	s.Add("num_attention_heads", a.Heads)
	s.Add("multi_latent_attention", a.IsLatent())
	s.Add("group_query_attention", !a.IsLatent())
	sizes(a)
	s.Add("attention_output_gate", a.Gated)
	s.Add("add_qkv_bias", a.QKVBias)
	s.Add("qk_layernorm", a.IsLatent() || a.QKNorm == model.QKNormPerHead || a.QKNorm == model.QKNormAllHeads)
	s.Add("qk_l2_norm", a.QKNorm == model.QKNormWeightless)
	s.AddUnless("softmax_type", cond.Pick(a.Sinks, "learnable", "vanilla"), "vanilla")

	noRope := arch.noRope()
	s.Add("no_rope_freq", args.If(a.Rope.Dim > 0 && slices.Contains(noRope, 1), noRope))
	windowed := arch.marks(func(l *model.Layer) bool { return l.Attention.Window > 0 })
	s.Record("window_size", args.If(a.Window > 0, pickle.Tuple{a.Window - 1, 0}))
	s.Flag("--window-size", args.If(a.Window > 0, fmt.Sprint(a.Window-1, ",0")))
	s.Add("window_attn_skip_freq", args.If(!grid.AllEqual(windowed), windowed))
	describeRope(s, a, arch.Framework)
}

func (arch *Architecture) noRope() []int {
	return arch.marks(func(l *model.Layer) bool { return l.Attention.Heads > 0 && l.Attention.Rope.Dim == 0 })
}

func attentionAlike(arch *Architecture, layer *model.Layer) bool {
	a, all := layer.Attention, arch.Attention
	if a.Rope.Dim == 0 && all.QKNorm == model.QKNormWeightless {
		a.QKNorm = all.QKNorm
	}
	a.Rope, a.Window, a.Chunk, a.Temperature = cmp.Or(a.Rope, all.Rope), cmp.Or(a.Window, all.Window), all.Chunk, all.Temperature
	return a == all
}

func checkAttention(arch *Architecture) error {
	switch a := &arch.Attention; {
	case a.Bidirectional:
		return errors.New("its attention is bidirectional (is_causal is false), and GPTModel's is causal")
	case a.Rope.Dim == 0 && !IsHybrid(arch.Spec):
		return errors.New("it has no rotary positions")
	}
	return nil
}

func attentionGaps(arch *Architecture) []gap {
	a, who := &arch.Attention, arch.Framework.Name
	scaling := scalingGap(a.Rope.Scaling, arch.Framework, a.IsLatent())
	return []gap{
		{"", a.QKNorm == model.QKNormWeightless && slices.Contains(arch.noRope(), 1),
			who + " applies the QK norm in layers without RoPE too, and the model does not"},
		{"", a.QKNorm == model.QKNormAllHeads && a.Heads > 1,
			"the QK norm spans all heads, which Megatron-Bridge can run and plain " + who + " cannot"},
		{"Chunk", a.Chunk > 0, fmt.Sprintf("%s has no chunked attention, so it differs from the model beyond %d tokens", who, a.Chunk)},
		{"Temperature", a.Temperature.Scale != 0,
			fmt.Sprintf("%s has no attention temperature, so it differs from the model, whose attn_scale is %v, from %v tokens on", who, a.Temperature.Scale, a.Temperature.Floor)},
		{"ClipQKV", a.ClipQKV != 0, fmt.Sprintf("%s does not clip queries, keys and values, which the model does at %v", who, a.ClipQKV)},
		{"Rope.Theta", a.Rope.Theta != math.Trunc(a.Rope.Theta), fmt.Sprintf("--rotary-base is a whole number, and the model's is %v", a.Rope.Theta)},
		{"Rope.Scaling", scaling != "", scaling + "; it must be set in code"},
	}
}
