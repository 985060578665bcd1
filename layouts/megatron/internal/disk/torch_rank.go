package disk

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A rankReader reads one mp_rank_* directory.
type rankReader struct {
	*Rank
	directory string
	iteration int
	tensors   []tensor.View
	omitted   Omissions
}

func (r *rankReader) read(dir layouts.Dir) error {
	file, root, err := ReadTorchFile(dir, path.Join(r.directory, rankFile))
	if err != nil {
		return err
	}
	r.File = file
	r.iteration, _ = pickle.Get[int](root, "iteration")
	r.Optimizer, _ = pickle.Get[any](root, "optimizer")
	top, _ := pickle.AsDict(root)
	rest := top.Clone()
	var states []*pickle.Dict
	for _, key := range stateKeys(top) {
		value, _ := top.Get(key)
		state, _ := pickle.AsDict(value)
		if state == nil || slices.Contains(states, state) {
			return fmt.Errorf("%s: %s is not a state dict of its own", file, key)
		}
		if err := r.addChunk(state); err != nil {
			return err
		}
		states = append(states, state)
		rest.Delete(key)
	}
	if len(r.Chunks) == 0 {
		return fmt.Errorf("%s: it has neither \"model\" nor \"model0\", so it holds no weights", file)
	}
	name := path.Join(r.directory, rankFile)
	r.omitted.addState(name, rest)
	r.omitted.addFiles(dir, r.directory, func(other string) bool { return other == name })
	return nil
}

// stateKeys returns "model", or else the keys of the virtual stages.
func stateKeys(top *pickle.Dict) (keys []string) {
	if _, ok := top.Get("model"); ok {
		return []string{"model"}
	}
	for v := range args.MaxLayers {
		key := "model" + strconv.Itoa(v)
		if _, ok := top.Get(key); !ok {
			break
		}
		keys = append(keys, key)
	}
	return keys
}

func (r *rankReader) addChunk(dict *pickle.Dict) error {
	state := State{}
	for _, entry := range dict.Entries {
		name, _ := entry.Key.(string)
		view, isTensor := entry.Value.(tensor.View)
		switch rule := omissionRule(name); {
		case rule != "" && isTensor && view.Size() > 0:
			r.omitted.add(rule, r.directory+"/"+name, view.Size())
		case rule != "" || entry.Value == nil:
		case isTensor && view.Shape.Elements() == 0: // TE's stand-in for a bias that is switched off
		case !isTensor && isTETensor(entry.Value):
			return fmt.Errorf("%s: %q is a quantised tensor of Transformer Engine, as fp8_param_gather leaves it; "+
				"save with --ckpt-format torch_dist, which holds plain weights", r.File, name)
		case !isTensor:
			return fmt.Errorf("%s: %q is not a tensor; moeckpt reads the checkpoints of Megatron Core's GPTModel", r.File, name)
		case state[name] != nil:
			return fmt.Errorf("%s: %s is stored twice", r.File, name)
		default:
			view.Name = name
			if err := checkWeight(r.File, view.Info); err != nil {
				return err
			}
			state[name], r.tensors = shard.StoredView(view), append(r.tensors, view)
		}
	}
	r.Chunks = append(r.Chunks, state)
	return nil
}

// isTETensor reports whether Transformer Engine would make the value, directly or for torch.
func isTETensor(value any) bool {
	object, _ := value.(*pickle.Object)
	return object != nil && slices.ContainsFunc(append(pickle.Tuple{object.Class}, object.Args...), func(maker any) bool {
		if call, ok := maker.(*pickle.Object); ok && len(call.Args) > 0 { // getattr(class, name), for a class method
			maker = call.Args[0]
		}
		global, _ := maker.(pickle.Global)
		return strings.HasPrefix(global.Module, "transformer_engine")
	})
}
