package fsdp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/distcp"
	"github.com/moeckpt/moeckpt/tensor"
)

// readDCP reads what torch.distributed.checkpoint.save wrote. The optimizer's chunks are not opened.
func readDCP(_ context.Context, dir layouts.Dir, s *stateDict) error {
	metadata, err := distcp.ReadIndex(dir)
	if err != nil {
		return err
	}
	prefix := modelPrefix(metadata.Tensors)
	var weights []*dcp.Tensor
	listed := map[layouts.Omission]int{}
	leaveOut := func(rule, key string, bytes int64) {
		group := omission(rule, groupOf(key), 0)
		if _, ok := listed[group]; !ok {
			listed[group], s.omitted = len(s.omitted), append(s.omitted, group)
		}
		s.omitted[listed[group]].Bytes += bytes
	}
	for _, t := range metadata.Tensors {
		if rule := stateRule(t.Name, prefix); rule != "" {
			leaveOut(rule, t.Name, t.Size())
		} else {
			weights = append(weights, t)
		}
	}
	for _, object := range metadata.Objects {
		leaveOut(cmp.Or(stateRule(object.Name, prefix), omit.TrainingState), object.Name, object.Length)
	}
	chunks, err := distcp.Chunks(weights, func(name string) (tensor.File, error) {
		file, err := dir.Open(name)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, errMissingRank(dir, name)
		}
		return file, err
	})
	if err != nil {
		return err
	}
	for i, t := range weights {
		if err := s.add(strings.TrimPrefix(t.Name, prefix), t.Shape, chunks[i]); err != nil {
			return err
		}
	}
	return nil
}

func errMissingRank(dir layouts.Dir, name string) error {
	return fmt.Errorf("%s is missing; copy it from the node that saved it, or use an earlier step", dir.Path(name))
}

// modelPrefix returns the key under which the model's state dict was saved, as in {"model": state},
// or "" if it was saved bare. Hugging Face's own names begin with "model." too.
func modelPrefix(tensors []*dcp.Tensor) string {
	for _, prefix := range []string{"app.model.", "model."} {
		for _, root := range []string{"model.", "lm_head.", "language_model.lm_head.", titanEmbedding} {
			if slices.ContainsFunc(tensors, func(t *dcp.Tensor) bool { return strings.HasPrefix(wrappers.Replace(t.Name), prefix+root) }) {
				return prefix
			}
		}
	}
	return ""
}

// stateRule says why a key is no part of the model, or returns "" if it may be.
func stateRule(key, prefix string) string {
	switch first, _, _ := strings.Cut(strings.TrimPrefix(key, "app."), "."); {
	case slices.Contains([]string{"optimizer", "optimizers", "optim"}, first):
		return omit.OptimizerState
	case slices.Contains([]string{"train_state", "dataloader", "lr_scheduler", "extra_state"}, first), !strings.HasPrefix(key, prefix):
		return omit.TrainingState
	}
	return ""
}

// groupOf returns the name under which a key is listed, since an optimizer has a dozen for each weight.
func groupOf(key string) string {
	if first, _, nested := strings.Cut(key, "."); nested && first != "model" {
		return first + ".*"
	}
	return key
}
