package megatron

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A savedRank is one mp_rank_* directory.
type savedRank struct {
	rank
	stage     int
	directory string

	file      string
	iteration int
	chunks    stateDicts // one for each virtual stage
	tensors   []tensor.View
	omitted   []layouts.Omission
}

func (r *savedRank) read(dir layouts.Dir) error {
	file, root, err := readTorchFile(dir, path.Join(r.directory, rankFile))
	if err != nil {
		return err
	}
	r.file = file
	r.iteration, _ = pickle.Get[int](root, "iteration")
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
	if len(r.chunks) == 0 {
		return fmt.Errorf("%s: it has neither \"model\" nor \"model0\", so it holds no weights", file)
	}
	r.omitState(rest)
	return r.omitFiles(dir)
}

// stateKeys returns "model", or else the keys of the virtual stages.
func stateKeys(top *pickle.Dict) (keys []string) {
	if _, ok := top.Get("model"); ok {
		return []string{"model"}
	}
	for v := range maxLayers {
		key := "model" + strconv.Itoa(v)
		if _, ok := top.Get(key); !ok {
			break
		}
		keys = append(keys, key)
	}
	return keys
}

func (r *savedRank) addChunk(dict *pickle.Dict) error {
	state := stateDict{}
	for _, entry := range dict.Entries {
		name, _ := entry.Key.(string)
		view, isTensor := entry.Value.(tensor.View)
		switch rule := omissionRule(name); {
		case rule != "" && isTensor && view.Size() > 0:
			r.omit(rule, name, view.Size())
		case rule != "" || entry.Value == nil:
		case isTensor && view.Shape.Elements() == 0: // TE's stand-in for a bias that is switched off
		case !isTensor:
			return fmt.Errorf("%s: %q is not a tensor; moeckpt reads the checkpoints of Megatron Core's GPTModel", r.file, name)
		case state[name] != nil:
			return fmt.Errorf("%s: %s is stored twice", r.file, name)
		default:
			view.Name = name
			if err := checkWeight(r.file, view.Info); err != nil {
				return err
			}
			state[name], r.tensors = shard.StoredView(view), append(r.tensors, view)
		}
	}
	r.chunks = append(r.chunks, state)
	return nil
}

func (r *savedRank) omit(rule, name string, bytes int64) {
	r.omitted = append(r.omitted, omission(rule, r.directory+"/"+name, bytes))
}

// omitState accounts for what the file holds beside the weights.
func (r *savedRank) omitState(rest *pickle.Dict) {
	seen := map[any]bool{}
	for _, entry := range rest.Entries {
		key, _ := entry.Key.(string)
		if rule, bytes := omissionRule(key), tensorBytes(entry.Value, seen); entry.Value != nil && (rule != "" || bytes > 0) {
			r.omit(cmp.Or(rule, ruleTraining), rankFile+": "+key, bytes)
		}
	}
}

// omitFiles accounts for the rank's other files, such as the distributed optimizer's.
func (r *savedRank) omitFiles(dir layouts.Dir) error {
	entries, err := dir.List(r.directory)
	for _, entry := range entries {
		if info, err := dir.Stat(path.Join(r.directory, entry.Name())); err == nil && entry.Name() != rankFile && info.Mode().IsRegular() {
			rule := pick(strings.Contains(entry.Name(), "optim"), ruleOptimizer, ruleTraining)
			r.omit(rule, entry.Name(), info.Size())
		}
	}
	return err
}
