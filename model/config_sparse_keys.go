package model

import (
	"cmp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// sparseLayers is the part of a Blueprint that says which layers have an indexer, a compressor or a hash table.
type sparseLayers struct {
	indexer Indexer
	// shared lists the layers that share an indexer, and period sums that up.
	shared []int
	period IndexerPeriod
	// pools has the Pool of each layer, MTP layers included. Those that have one use pooledRope.
	pools      []int
	pooledRope Rope
	// hashed counts the first layers, which route by a hash table.
	hashed int
}

func (s *sparseLayers) apply(i int, layer *Layer) {
	if a := &layer.Attention; s.indexer.TopK > 0 {
		a.Indexer = s.indexer
		a.Indexer.Shared = slices.Contains(s.shared, i)
		if i < len(s.pools) && s.pools[i] > 0 {
			a.Compressed.Pool, a.Rope = s.pools[i], s.pooledRope
		}
	}
	if i < s.hashed {
		layer.MoE.Router.Hashed = true
	}
}

// absorb is the inverse of apply. plain is the RoPE of the layers without a compressor, and stays if there are none.
func (s *sparseLayers) absorb(spec *Spec, plain *Rope) {
	s.shared, s.period, s.pools, s.hashed = nil, spec.IndexerPeriod(), nil, 0
	for i, layer := range slices.Concat(spec.Layers, spec.MTP) {
		a := layer.Attention
		if s.indexer, s.pools = cmp.Or(a.Indexer, s.indexer), append(s.pools, a.Compressed.Pool); a.Indexer.Shared {
			s.shared = append(s.shared, i)
		}
		if a.Compressed.Pool > 0 {
			s.pooledRope = a.Rope
		} else {
			*plain = a.Rope
		}
		if layer.MoE.Router.Hashed {
			s.hashed++
		}
	}
}

func (k *Keys) indexer(b *Blueprint) {
	k.Size("index_n_heads", &b.sparse.indexer.Heads)
	k.Size("index_head_dim", &b.sparse.indexer.HeadDim)
	k.Size("index_topk", &b.sparse.indexer.TopK)
}

// sparseAttention ties the keys of DeepSeek-V3 with an indexer.
func (k *Keys) sparseAttention(b *Blueprint) {
	k.Decoder(b, "num_hidden_layers")
	k.LatentAttention(b)
	k.refuseOthers("rope_interleave", true)
	k.indexer(b)
	b.Attention.Rope.Interleaved, b.sparse.indexer.NormEps = true, 1e-6

	const sparse = "deepseek_sparse_attention"
	if k.object.Has("layer_types") {
		layerFlags(k, b, "layer_types", new([]int), [2]string{sparse, sparse}, texts, func(int) bool { return false })
	}
	k.Require("hidden_act", "silu", "swish")
	k.refuseOthers("mlp_bias", false)
	k.Harmless("moe_router_dtype")
	k.groupedExperts(b, "n_routed_experts|num_local_experts|num_experts", "n_shared_experts")
	k.mlpLayerTypes(b)
	k.predictionLayers(&b.MTP)
}

// sharedIndexers ties three spellings of which layers have an indexer. As in transformers, the list comes
// before the pattern, and the pattern before the period.
func (k *Keys) sharedIndexers(b *Blueprint) {
	const listKey, patternKey, everyKey, offsetKey = "indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"
	words, counts := [2]string{"full", "shared"}, integers(0, maxSize, true)
	period := IndexerPeriod{get(k, everyKey, counts), get(k, offsetKey, counts)}
	usual := b.layersWhere(period.Shares)
	if pattern := k.object.Value(patternKey); pattern != nil && k.mode != reading {
		k.put(patternKey, nil) // the list or the period will say it
	} else if pattern != nil {
		in := k.within(pyjson.New())
		if letters, ok := pattern.(string); ok {
			pattern = lists.Convert(strings.Split(letters, ""), func(letter string) any {
				return cmp.Or(map[string]string{"F": words[0], "S": words[1]}[letter], letter)
			})
		}
		in.object.Set(patternKey, pattern)
		layerFlags(in, b, patternKey, &usual, words, texts, period.Shares)
	}
	layerFlags(k, b, listKey, &b.sparse.shared, words, texts, func(i int) bool { return slices.Contains(usual, i) })
	// Serving engines read the period alone.
	if own := b.sparse.period; k.mode != reading && own.Every > 0 && !slices.Equal(b.layersWhere(period.Shares), b.sparse.shared) {
		k.put(everyKey, own.Every)
		k.put(offsetKey, own.Offset)
	}
}

// The sizes of pool that transformers knows, by its names for them.
var poolTypes = map[string]int{"sliding_attention": 0, "compressed_sparse_attention": IndexedPool, "heavily_compressed_attention": 128}

// pools ties compress_ratios, which lists the MTP layers too. transformers saves layer_types in its place.
func (k *Keys) pools(b *Blueprint) {
	const key, typesKey = "compress_ratios", "layer_types"
	rates := k.within(k.object.Child("compress_rates"))
	for name, pool := range poolTypes {
		rates.refuseOthers(name, pool)
	}
	k.refuseOthers("compress_rate_csa", IndexedPool)
	k.refuseOthers("compress_rate_hca", 128)

	stated, _ := list(k, key, codec[int]{saying("0, 4 or 128"), func(value any) (int, bool) {
		n, ok := asFloat(value)
		return int(n), ok && (n == 0 || n == IndexedPool || n == 128)
	}, false})
	if types, ok := list(k, typesKey, codec[int]{saying("a layer type of DeepSeek-V4"), func(value any) (int, bool) {
		name, _ := value.(string)
		pool, known := poolTypes[name]
		return pool, known
	}, false}); ok {
		stated = append(types, stated[min(len(types), len(stated)):]...)
	}
	sized := func(pools []int) []int { return slices.Concat(pools, make([]int, b.Depth+b.MTP))[:b.Depth+b.MTP] }
	switch wanted := sized(b.sparse.pools); {
	case k.mode == reading && len(stated) < b.Depth:
		k.fail("%s lists %d layers, but there are %d", key, len(stated), b.Depth)
	case k.mode == reading:
		b.sparse.pools = stated
	case len(stated) < b.Depth || !slices.Equal(sized(stated), wanted):
		k.put(key, wanted)
		k.object.Delete(typesKey)
	}
}

// hashLayers ties num_hash_layers. transformers saves mlp_layer_types in its place.
func (k *Keys) hashLayers(b *Blueprint) {
	const key, typesKey = "num_hash_layers", "mlp_layer_types"
	stated := min(get(k, key, integers(0, MaxLayers, false)), b.Depth)
	types, listed := list(k, typesKey, texts)
	if listed {
		if stated = slices.Index(types, "moe"); stated < 0 {
			stated = len(types)
		}
		stated = min(stated, b.Depth)
	}
	if k.mode != reading {
		if k.mode == creating || stated != b.sparse.hashed || listed && len(types) != b.Depth {
			k.put(key, b.sparse.hashed)
			k.object.Delete(typesKey)
		}
		return
	}
	b.sparse.hashed = stated
	want := slices.Concat(slices.Repeat([]string{"hash_moe"}, stated), slices.Repeat([]string{"moe"}, b.Depth-stated))
	if listed && !slices.Equal(types[:min(len(types), b.Depth)], want) {
		k.fail(`%s must list %d layers: first those of "hash_moe", then those of "moe"`, typesKey, b.Depth)
	}
}

// pooledRope ties DeepSeek-V4's two RoPEs. Only the compressor's layers are scaled, by default with no change of
// amplitude. transformers saves them as "main" and "compress" in rope_parameters, and then that default is gone.
func (k *Keys) pooledRope(b *Blueprint) {
	const dimKey, shareKey = "qk_rope_head_dim", "partial_rotary_factor"
	plain, pooled, headDim := &b.Attention.Rope, &b.sparse.pooledRope, b.Attention.HeadDim
	k.Size(dimKey, &plain.Dim)
	if share := get(k, shareKey, floats(true)); share > 0 && k.mode == reading {
		plain.Dim = int(min(share, 2) * float64(headDim))
	}

	scaled, settings := &Blueprint{MaxPositions: b.MaxPositions}, k.object.Child("rope_parameters")
	scaled.Attention.Rope = *pooled
	s := &scaled.Attention.Rope.Scaling
	if main, compress := settings.Child("main"), settings.Child("compress"); main != nil && compress != nil {
		k.Harmless("rope_theta", "compress_rope_theta")
		k.within(settings).Harmless("rope_theta", "rope_type", shareKey)
		k.within(main).refuseOthers("rope_type", "default")
		k.within(main).Float("rope_theta", &plain.Theta)
		in := k.within(pyjson.New())
		in.object.Set("rope_parameters", compress)
		in.rope(scaled)
	} else {
		k.Float("rope_theta", &plain.Theta)
		k.Float("compress_rope_theta", &scaled.Attention.Rope.Theta)
		if s.AttentionFactor == 1 {
			s.AttentionFactor = 0
		}
		k.ropeScaling(scaled)
		if s.Kind == "yarn" {
			s.AttentionFactor = cmp.Or(s.AttentionFactor, 1)
		}
	}
	if s.AttentionFactor != 0 {
		s.Mscale, s.MscaleAllDim = 0, 0
	}
	*pooled = scaled.Attention.Rope
	plain.Interleaved, pooled.Interleaved, pooled.Dim = true, true, plain.Dim
}
