package megatron

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A tower says how Megatron-Bridge stores the vision and audio modules of a family. The model carries
// them under Hugging Face's names.
type tower struct {
	// modules pairs the beginnings of Hugging Face's names with Bridge's. The first is never absent.
	modules [][2]string
	// rebuilt says that Bridge builds it of Megatron's modules. Otherwise it is Hugging Face's own, unchanged.
	rebuilt bool
	// tokens begin the keys of the special tokens' numbers that the provider takes from the config.
	tokens string
}

var (
	qwenTower  = &tower{modules: [][2]string{{"model.visual.", "vision_model."}}, rebuilt: true, tokens: "image video vision_start vision_end bos eos"}
	glmTower   = &tower{modules: [][2]string{{"model.visual.", "visual."}}, tokens: "image video image_start image_end video_start video_end eos"}
	kimiTower  = &tower{modules: [][2]string{{"vision_tower.", "vision_tower."}, {"mm_projector.", "mm_projector."}}, tokens: "media_placeholder bos eos"}
	gemmaTower = &tower{modules: [][2]string{
		{"model.vision_tower.", "vision_tower."}, {"model.embed_vision.", "embed_vision."},
		{"model.audio_tower.", "audio_tower."}, {"model.embed_audio.", "embed_audio."},
	}, tokens: "image video audio bos eos"}
)

// rebuiltNames pairs Hugging Face's names in a rebuilt tower with Bridge's. Where a name has a
// number, #, Bridge stacks the tensors instead.
var rebuiltNames = func() (pairs [][2]string) {
	const attention = "decoder.layers.self_attention."
	for _, leaf := range []string{"weight", "bias"} {
		for _, module := range [][2]string{
			{"blocks.#.norm1.", attention + "linear_qkv.layer_norm_"},
			{"blocks.#.attn.qkv.", attention + "linear_qkv."},
			{"blocks.#.attn.proj.", attention + "linear_proj."},
			{"blocks.#.norm2.", "decoder.layers.mlp.linear_fc1.layer_norm_"},
			{"blocks.#.mlp.linear_fc1.", "decoder.layers.mlp.linear_fc1."},
			{"blocks.#.mlp.linear_fc2.", "decoder.layers.mlp.linear_fc2."},
			{"deepstack_merger_list.#.norm.", "decoder.deepstack_merger_list.patch_norm."},
			{"deepstack_merger_list.#.linear_fc1.", "decoder.deepstack_merger_list.linear_fc1."},
			{"deepstack_merger_list.#.linear_fc2.", "decoder.deepstack_merger_list.linear_fc2."},
			{"merger.norm.", "merger.patch_norm."},
			{"merger.linear_fc1.", "merger.linear_fc1."},
			{"merger.linear_fc2.", "merger.linear_fc2."},
			{"patch_embed.proj.", "patch_embed.proj."},
			{"pos_embed.", "pos_embed."},
		} {
			pairs = append(pairs, [2]string{module[0] + leaf, module[1] + leaf})
		}
	}
	return pairs
}()

// The sides of a pair of names.
const (
	ofHF = iota
	ofBridge
)

var layerNumber = regexp.MustCompile(`\.\d+\.`)

// names returns both names of a tensor, given that of one side. Hugging Face's has # if Bridge stacks it.
func (t *tower) names(name string, side int) (pair [2]string, ok bool) {
	for _, module := range t.modules {
		rest, found := strings.CutPrefix(name, module[side])
		if found && !t.rebuilt {
			return [2]string{module[ofHF] + rest, module[ofBridge] + rest}, true
		}
		for _, known := range rebuiltNames {
			if found && (side == ofBridge && known[side] == rest || side == ofHF && known[side] == layerNumber.ReplaceAllString(rest, ".#.")) {
				return [2]string{module[ofHF] + known[ofHF], module[ofBridge] + known[ofBridge]}, true
			}
		}
	}
	return pair, false
}

// placement states one of Bridge's tensors. layers is 0 unless it is stacked, and shape is that of one layer's.
func (t *tower) placement(names [2]string, layers int, shape tensor.Shape, heads int) disk.TowerTensor {
	one := func(name string) shard.Expr {
		e := shard.Param(name, shape)
		if !t.rebuilt || !strings.Contains(name, ".attn.qkv.") {
			return e
		}
		if heads < 1 || heads > args.MaxHeads {
			return shard.Invalid(fmt.Errorf("vision_config.num_heads is %d; give the model's Hugging Face config with --config", heads))
		}
		// Hugging Face has all queries, then keys, then values. Bridge has the three of each head together.
		var parts []shard.Expr
		for head := range heads {
			for kind := range 3 {
				parts = append(parts, shard.Split(e, 0, kind*heads+head, 3*heads))
			}
		}
		return shard.Concat(0, parts...)
	}
	placed := disk.TowerTensor{Stacked: layers > 0, OfMegatron: t.rebuilt && !strings.Contains(names[ofBridge], "_embed.")}
	if placed.Name = names[ofBridge]; layers == 0 {
		placed.Expr = one(names[ofHF])
		return placed
	}
	stack := make([]shard.Expr, layers)
	for i := range stack {
		stack[i] = one(strings.Replace(names[ofHF], "#", strconv.Itoa(i), 1))
	}
	placed.Expr = shard.Stack(stack...)
	return placed
}

func (t *tower) stacks(names [2]string) bool { return t.rebuilt && strings.Contains(names[ofHF], "#") }

// read returns the stored tensors under Hugging Face's names.
func (t *tower) read(where string, stored disk.State, heads int) (shard.Values, error) {
	var placements []shard.Placement
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		names, known := t.names(name, ofBridge)
		shape, layers := stored[name].Shape(), 0
		if known && t.stacks(names) {
			if len(shape) < 2 || shape[0] < 1 || shape[0] > args.MaxLayers {
				return nil, fmt.Errorf("%s: %s has shape %v; want a stack of 1 to %d layers", where, name, shape, args.MaxLayers)
			}
			shape, layers = shape[1:], shape[0]
		}
		if known { // The binder names the others.
			placements = append(placements, t.placement(names, layers, shape, heads).Placement)
		}
	}
	var binder shard.Binder
	if err := binder.Bind(where, stored, placements); err != nil {
		return nil, err
	}
	return binder.Values()
}

// place states the carried tensors that belong to the tower, and names the others.
func (t *tower) place(m *model.Model, heads int) (placed []disk.TowerTensor, others []string, err error) {
	members := map[[2]string][]string{}
	for _, name := range m.Carried {
		if names, known := t.names(name, ofHF); known {
			members[names] = append(members[names], name)
		} else if strings.HasPrefix(name, t.modules[0][ofHF]) {
			return nil, nil, fmt.Errorf("Megatron-Bridge's tower has no place for %s", name)
		} else {
			others = append(others, name)
		}
	}
	for _, names := range slices.SortedFunc(maps.Keys(members), func(a, b [2]string) int { return strings.Compare(a[ofBridge], b[ofBridge]) }) {
		layers := 0
		if t.stacks(names) {
			layers = len(members[names])
		}
		placed = append(placed, t.placement(names, layers, m.Values[members[names][0]].Shape(), heads))
	}
	if !slices.ContainsFunc(placed, func(p disk.TowerTensor) bool { return strings.HasPrefix(p.Name, t.modules[0][ofBridge]) }) {
		return nil, nil, fmt.Errorf("it has no tensors %s*, and Megatron-Bridge does not load this family without its tower; "+
			"--config with the published model gives the tower back", t.modules[0][ofHF])
	}
	return placed, others, nil
}

// takeTower separates a multimodal checkpoint's tower from its language model. It returns nil if there is none.
func takeTower(saved *disk.Saved, run *runConfig, config *model.Config) (shard.Values, error) {
	stored, where := saved.TakeTowers(), saved.Stages[0][0].File
	if stored == nil {
		return nil, nil
	}
	family, name := bridgeFamilyOf(run, config)
	if family.tower == nil {
		return nil, fmt.Errorf("%s: is a multimodal checkpoint, and moeckpt knows no tower of %.200q; it knows those of %s, given their config with --config",
			where, name, strings.Join(familiesWithTowers(), " "))
	}
	return family.tower.read(where, stored, towerHeads(run, config))
}

// towerHeads counts the vision tower's attention heads, or returns 0 if nothing says.
func towerHeads(run *runConfig, config *model.Config) int {
	var section any
	if run != nil {
		section = run.provider["vision_config"]
	} else if config != nil {
		section, _ = config.Get("vision_config")
	}
	settings, _ := section.(map[string]any)
	heads, given := settings["num_heads"].(int)
	if !given && settings != nil {
		return defaultTowerHeads
	}
	return heads
}

// defaultTowerHeads is transformers' for Qwen3-VL and Qwen3.5.
const defaultTowerHeads = 16

// addTower makes a model carry its tower. The optimizer has states for that too, which nothing here can hold.
func addTower(c *layouts.Checkpoint, tower shard.Values) {
	if tower != nil {
		maps.Copy(c.Model.Values, tower)
		c.Model.Carried, c.Optimizer = slices.Sorted(maps.Keys(tower)), nil
	}
}
