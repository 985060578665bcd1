package blocks

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	register(model.CompressedAttentionBlock, &kind{
		keys:     "o_groups o_lora_rank csa_window_size csa_compress_rotary_base csa_dense_mode " + poolsKey,
		variants: []string{compressedVariant}, needsTE: true, numbered: true,
		read: readCompressed, readMTP: (*Reader).compressed, complete: completeCompressed,
		describe: describeCompressed, check: checkCompressed, gaps: compressedGaps,
		alike: func(*Architecture, *model.Layer) bool { return true }, // reading the args back shows what they cannot say
		splits: func(*Architecture, Dialect, int) []split {
			return []split{{1, "key-value head of compressed attention, which Megatron runs on one tensor rank"}}
		},
		place: placeCompressed,
	})
}

const compressedVariant, poolsKey = "dsv4_hybrid", "csa_compress_ratios"

func placeCompressed(p *placer, b model.Block) {
	const module, core = "self_attention.", "self_attention.core_attention."
	p.replicate("input_layernorm.weight", b.Norm)
	p.replicate(module+"linear_o_group_proj", model.GroupOutput)
	p.replicate(core+"attn_sink", model.AttentionSinks)
	p.compressor(core+"compressor.", model.KeyCompressor())
	p.indexer(module)
	p.compressor(core+"indexer.compressor.", model.IndexerCompressor())
	p.replicate(module+"linear_proj.weight", model.Output)
	p.replicate(module+"linear_q_down_proj.weight", model.QueryDown)
	p.replicate(module+"linear_q_up_proj.weight", model.Query)
	p.replicate(module+"linear_kv_proj.weight", model.KVDown)
	p.replicate(module+"kv_layernorm.weight", model.KVLatentNorm)
	p.replicate(module+"q_layernorm.weight", model.QueryLatentNorm)
}

func (p *placer) compressor(module string, roles model.Compressor) {
	p.replicate(module+"ape", roles.Bias)
	p.replicate(module+"linear_wkv.weight", roles.Value)
	p.replicate(module+"linear_wgate.weight", roles.Gate)
	p.replicate(module+"norm.weight", roles.Norm)
}

func readCompressed(a *Reader, spec *model.Spec) {
	if !a.hasVariantOf(model.CompressedAttentionBlock) {
		for _, key := range []string{poolsKey, hyperKey, hashLayersKey} {
			if a.On(key) {
				a.Failf("%s is %s; moeckpt cannot convert such a checkpoint unless %s is %s", key, args.Show(a.Values[key]), variantKey, compressedVariant)
			}
		}
		return
	}
	if a.On("csa_dense_mode") {
		a.Reject("csa_dense_mode", "False; moeckpt cannot convert compressed attention without its indexers")
	}
	if a.Number("rotary_percent", 1) != 1 {
		a.Reject("rotary_percent", "1; qk_pos_emb_head_dim gives the rotated channels")
	}
	for i := range spec.Layers {
		a.compressed(&spec.Layers[i], i)
		spec.Layers[i].Hyper = a.hyper()
	}
}

// compressed gives layer i its attention.
func (a *Reader) compressed(layer *model.Layer, i int) {
	at := model.Attention{
		Heads: a.Need("num_attention_heads", args.MaxHeads), KVHeads: 1, HeadDim: a.Need("v_head_dim", args.MaxSize), Window: a.Need("csa_window_size", args.MaxSize),
		Rope: model.Rope{Dim: a.Need("qk_pos_emb_head_dim", args.MaxSize), Theta: a.Number("rotary_base", 0), Interleaved: true},
		Compressed: model.Compressed{
			QRank: a.Need("q_lora_rank", args.MaxSize), Groups: a.Need("o_groups", args.MaxSize), GroupRank: a.Need("o_lora_rank", args.MaxSize),
		},
	}
	if pools, _ := pickle.AsInts(a.Values[poolsKey]); i < len(pools) {
		at.Compressed.Pool = pools[i]
	} else {
		a.Reject(poolsKey, fmt.Sprintf("a list with an entry for layer %d", i))
	}
	if at.Compressed.Pool > 0 {
		y := a.yarn(latentYarn)
		y.mscale, y.mscaleAllDim, y.truncate = 0, 0, true // the rotation keeps its amplitude, whatever they say
		if at.Rope.Theta, at.Rope.Scaling = a.Number("csa_compress_rotary_base", 0), y.scaling(); at.Rope.Theta == 0 {
			a.Failf("csa_compress_rotary_base is not recorded")
		}
	}
	if at.Compressed.Pool == model.IndexedPool {
		at.Indexer = a.indexer()
	}
	layer.Attention = at
}

func completeCompressed(_ *Reader, layer *model.Layer, _ int, config *Architecture) {
	if rope, hint := &layer.Attention.Rope, config.attentionWhere(hasNoPool).Rope; rope.Theta == 0 {
		rope.Theta = hint.Theta
	}
	if hint := config.Layers[0].Hyper; layer.Hyper.Streams > 0 && hint.Streams > 0 {
		layer.Hyper.Eps = hint.Eps
	}
}

func hasPool(a *model.Attention) bool   { return a.Compressed.Pool > 0 }
func hasNoPool(a *model.Attention) bool { return !hasPool(a) }

// attentionWhere returns the first layer's attention that passes a test, or none.
func (arch *Architecture) attentionWhere(test func(*model.Attention) bool) model.Attention {
	for _, layer := range AllLayers(arch.Spec) {
		if test(&layer.Attention) {
			return layer.Attention
		}
	}
	return model.Attention{}
}

func (arch *Architecture) pools() (pools []int) {
	for _, layer := range AllLayers(arch.Spec) {
		pools = append(pools, layer.Attention.Compressed.Pool)
	}
	return pools
}

func describeCompressed(arch *Architecture, s *args.Settings) {
	a, plain, pooled := &arch.Attention, arch.attentionWhere(hasNoPool).Rope, arch.attentionWhere(hasPool).Rope
	s.Add("num_attention_heads", a.Heads)
	s.Add(variantKey, compressedVariant)
	s.Add("multi_latent_attention", true)
	s.Add("qk_layernorm", true)
	s.Add("q_lora_rank", a.Compressed.QRank)
	s.Add("v_head_dim", a.HeadDim)
	s.Add("qk_pos_emb_head_dim", a.Rope.Dim)
	s.Add("o_groups", a.Compressed.Groups)
	s.Add("o_lora_rank", a.Compressed.GroupRank)
	s.Add("csa_window_size", a.Window)
	s.Add(poolsKey, arch.pools())
	if indexed := arch.attentionWhere((*model.Attention).HasIndexer); indexed.HasIndexer() {
		describeIndexer(s, indexed.Indexer)
	}
	s.Flag("--dsa-kernel-backend", "none")

	s.Add("position_embedding_type", "rope")
	s.Add("rotary_base", int(cmp.Or(plain.Theta, a.Rope.Theta)))
	s.Add("csa_compress_rotary_base", cmp.Or(pooled.Theta, a.Rope.Theta))
	y := defaultYarn
	if pooled.Scaling.Kind == "yarn" {
		y = yarnFrom(pooled.Scaling)
	}
	y.mscale, y.mscaleAllDim = 1, 1
	s.Add("rope_type", "yarn")
	describeYarn(s, y, latentYarn)
	s.Flag(args.FlagName(latentYarn.positions), y.positions)
	describeHyper(arch, s)
}

func checkCompressed(arch *Architecture) error {
	pools := arch.pools()
	if i := slices.IndexFunc(pools, func(pool int) bool { return pool != 0 && pool != model.IndexedPool && pool != 128 }); i >= 0 {
		return fmt.Errorf("layer %d pools %d tokens, and Megatron's compressors pool 4 or 128", i, pools[i])
	}
	return checkAttention(arch)
}

func compressedGaps(arch *Architecture) []gap {
	s, hyper, who := arch.attentionWhere(hasPool).Rope.Scaling, arch.Layers[0].Hyper, arch.Framework.Name
	return []gap{
		{"", s.Kind == "yarn" && (s.BetaFast != defaultYarn.betaFast || s.BetaSlow != defaultYarn.betaSlow),
			fmt.Sprintf("no flag gives this attention YaRN with beta_fast=%v and beta_slow=%v; it must be set in code", s.BetaFast, s.BetaSlow)},
		{"Hyper.Eps", hyper.Streams > 0 && hyper.Eps != hyperEps,
			fmt.Sprintf("%s gives hyper-connections an epsilon of %v, and the model %v", who, hyperEps, hyper.Eps)},
	}
}
