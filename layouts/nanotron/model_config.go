package nanotron

import (
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
)

// Limits on a config's sizes. They keep the arithmetic on shapes inside an int.
const (
	maxHeads   = 1 << 10
	maxExperts = 1 << 16
	maxWidth   = 1 << 20
	maxVocab   = 1 << 22
)

// llamoeTheta is the base of llamoe's RoPE, which no setting changes.
const llamoeTheta = 10000

// allLayers, alone in moe_config.layers, stands for every layer.
const allLayers = -1

// modelConfig is nanotron's model_config, for either model.
type modelConfig struct {
	Hidden       int    `yaml:"hidden_size"`
	Intermediate int    `yaml:"intermediate_size"`
	Layers       int    `yaml:"num_hidden_layers"`
	Heads        int    `yaml:"num_attention_heads"`
	KVHeads      int    `yaml:"num_key_value_heads"`
	MaxPositions int    `yaml:"max_position_embeddings"`
	Vocab        int    `yaml:"vocab_size"` // padding included
	NormEps      float  `yaml:"rms_norm_eps"`
	Activation   string `yaml:"hidden_act"`          // llamoe never reads it
	Tied         bool   `yaml:"tie_word_embeddings"` // nor this

	Llamoe llamoeConfig `yaml:",inline"`
	Qwen   qwenConfig   `yaml:",inline"`
	// Other holds the remaining keys, which checkKeys classes.
	Other document `yaml:",inline"`
}

type llamoeConfig struct {
	Is      bool `yaml:"is_llamoe_config,omitempty"`
	Experts int  `yaml:"moe_num_experts,omitempty"`
	TopK    int  `yaml:"num_experts_per_tok,omitempty"`
}

type qwenConfig struct {
	Is          bool  `yaml:"is_qwen2_config,omitempty"`
	Bias        bool  `yaml:"attention_bias,omitempty"`
	Theta       float `yaml:"rope_theta,omitempty"`
	Interleaved *bool `yaml:"rope_interleaved,omitempty"`
	// Interpolation divides the positions.
	Interpolation float `yaml:"rope_seq_len_interpolation_factor,omitempty"`
	Window        int   `yaml:"sliding_window_size,omitempty"`
	// Every NoRopeEvery-th layer has neither RoPE nor a window.
	NoRopeEvery int        `yaml:"no_rope_layer,omitempty"`
	MoE         *moeConfig `yaml:"moe_config,omitempty"`
}

type moeConfig struct {
	Experts     int      `yaml:"num_experts"`
	TopK        int      `yaml:"top_k"`
	Width       int      `yaml:"moe_intermediate_size"`
	Shared      bool     `yaml:"enable_shared_expert"`
	SharedWidth int      `yaml:"shared_expert_intermediate_size"`
	Layers      []int    `yaml:"layers"`
	Other       document `yaml:",inline"`
}

// parseModelConfig checks a model_config, and gives absent keys nanotron's defaults.
func parseModelConfig(doc document) (*modelConfig, error) {
	c := &modelConfig{
		Hidden: 4096, Intermediate: 11008, Layers: 32, Heads: 32, MaxPositions: 2048, Vocab: 32000,
		NormEps: 1e-6, Activation: "silu",
	}
	if doc["is_llamoe_config"] == true {
		c.Llamoe = llamoeConfig{Experts: 1, TopK: 1}
	} else {
		c.Qwen.Theta = 10000
	}
	if doc["moe_config"] != nil {
		c.Qwen.Is = true
		c.Qwen.MoE = &moeConfig{Experts: 8, TopK: 2, Width: 1408, SharedWidth: 5632, Layers: []int{allLayers}}
	}
	if err := recode(doc, c); err != nil {
		return nil, err
	}
	if c.KVHeads == 0 {
		c.KVHeads = c.Heads
	}
	return c, c.check()
}

type bound struct {
	key          string
	value, limit int
}

func (c *modelConfig) check() error {
	bounds := []bound{
		{"hidden_size", c.Hidden, maxWidth}, {"intermediate_size", c.Intermediate, maxWidth},
		{"num_hidden_layers", c.Layers, model.MaxLayers}, {"vocab_size", c.Vocab, maxVocab},
		{"num_attention_heads", c.Heads, maxHeads}, {"num_key_value_heads", c.KVHeads, c.Heads},
	}
	switch moe := c.Qwen.MoE; {
	case !c.Llamoe.Is && !c.Qwen.Is:
		return errors.New("neither is_llamoe_config nor is_qwen2_config is set; llamoe and Qwen2-MoE are the nanotron models that can be read")
	case c.Llamoe.Is && c.Qwen != qwenConfig{}, c.Qwen.Is && c.Llamoe != llamoeConfig{}:
		return errors.New("it mixes settings of llamoe and of Qwen2, and nanotron would refuse it")
	case c.Llamoe.Is:
		bounds = append(bounds, bound{"moe_num_experts", c.Llamoe.Experts, maxExperts}, bound{"num_experts_per_tok", c.Llamoe.TopK, c.Llamoe.Experts})
	case c.Activation != "silu" && c.Activation != "swish":
		return fmt.Errorf("hidden_act is %q; only silu is supported", c.Activation)
	case c.Qwen.Theta <= 0:
		return fmt.Errorf("rope_theta is %v; want a positive number", c.Qwen.Theta)
	case moe != nil && len(moe.Layers) > model.MaxLayers:
		return fmt.Errorf("moe_config lists %d layers; the limit is %d", len(moe.Layers), model.MaxLayers)
	case moe != nil:
		bounds = append(bounds, bound{"num_experts", moe.Experts, maxExperts}, bound{"top_k", moe.TopK, moe.Experts}, bound{"moe_intermediate_size", moe.Width, maxWidth})
		if moe.Shared {
			bounds = append(bounds, bound{"shared_expert_intermediate_size", moe.SharedWidth, maxWidth})
		}
	}
	for _, b := range bounds {
		if b.value < 1 || b.value > b.limit {
			return fmt.Errorf("%s is %d; want 1 to %d", b.key, b.value, b.limit)
		}
	}
	if c.Hidden%(2*c.Heads) != 0 || c.Heads%c.KVHeads != 0 {
		return fmt.Errorf("hidden_size %d does not make %d heads of even width in %d equal groups", c.Hidden, c.Heads, c.KVHeads)
	}
	return c.spec().Normalise()
}

// interleaved reports whether RoPE turns adjacent rows of the stored queries and keys together.
func (c *modelConfig) interleaved() bool {
	return c.Llamoe.Is || c.Qwen.Interleaved != nil && *c.Qwen.Interleaved
}

// spec returns what nanotron computes under this config. Its vocabulary includes any padding.
func (c *modelConfig) spec() *model.Spec {
	spec := &model.Spec{
		Hidden: c.Hidden, Vocab: c.Vocab, Tied: c.Tied && c.Qwen.Is,
		NormEps: float64(c.NormEps), MaxPositions: c.MaxPositions,
		Layers: make([]model.Layer, c.Layers),
	}
	for i := range spec.Layers {
		layer := &spec.Layers[i]
		layer.Attention, layer.MoE = c.attention(i), c.moe(i)
		if layer.MoE.Experts == 0 {
			layer.Dense = c.Intermediate
		}
	}
	return spec
}

func (c *modelConfig) attention(layer int) model.Attention {
	a := model.Attention{Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.Hidden / c.Heads, QKVBias: c.Qwen.Bias}
	switch q := c.Qwen; {
	case c.Llamoe.Is:
		a.Rope = model.Rope{Dim: a.HeadDim, Theta: llamoeTheta}
	case q.NoRopeEvery == 0 || (layer+1)%q.NoRopeEvery != 0:
		a.Rope, a.Window = model.Rope{Dim: a.HeadDim, Theta: float64(q.Theta)}, q.Window
		if q.Interpolation != 0 && q.Interpolation != 1 {
			a.Rope.Scaling = model.RopeScaling{Kind: "linear", Factor: float64(q.Interpolation)}
		}
	}
	return a
}

func (c *modelConfig) moe(layer int) model.MoE {
	if c.Llamoe.Is {
		return model.MoE{
			Experts: c.Llamoe.Experts, Width: c.Intermediate,
			Activation: model.Activation{Kind: model.GELU}, Router: model.Router{TopK: c.Llamoe.TopK, Scale: 1},
		}
	}
	m := c.Qwen.MoE
	if m == nil || !slices.Equal(m.Layers, []int{allLayers}) && !slices.Contains(m.Layers, layer) {
		return model.MoE{}
	}
	moe := model.MoE{
		Experts: m.Experts, Width: m.Width,
		Activation: model.Activation{Kind: model.SwiGLU}, Router: model.Router{TopK: m.TopK, Scale: 1},
	}
	if m.Shared {
		moe.Shared, moe.SharedScale = m.SharedWidth, true
	}
	return moe
}
