package edit

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/layouts"
)

// factorBytes is how much of the adapters each worker may keep in memory.
const factorBytes = 12 << 20

// merge adds the adapters in turn, to the model as it is decoded.
func (m *Result) merge(ctx context.Context, e Options, src *source.Checkpoint, target layouts.Layout, jobs int, memory int64) error {
	if m.Quantised() && target.Traits().Published && e.quantiser() == "" && e.DType == 0 {
		src.Warnf("the merged model is written in bf16; --quantize-like %s gives it the base's number formats", src.Path)
	}
	if m.Quantised() {
		if err := m.become(m.Dequantised()); err != nil {
			return err
		}
	}
	if m.Quantised() {
		return errors.New("--adapter: the base has quantised tensors that cannot be decoded")
	}
	room := cmp.Or(jobs, cores.Count()) * factorBytes
	if memory > 0 {
		room = min(room, int(memory/3))
	}
	cache := lora.NewCache(room)
	for _, path := range e.Adapters {
		adapter, err := src.OpenAdapter(ctx, path)
		if err != nil {
			return fmt.Errorf("--adapter: %w", err)
		}
		if err := m.mergeOne(adapter, src, cache); err != nil {
			return fmt.Errorf("--adapter %s: %w", path, err)
		}
		m.Notes = append(m.Notes, fmt.Sprintf("merged %s: %s of rank %d on %s", path, adapter.Format, adapter.Rank, display.Count(len(adapter.Modules), "module")))
	}
	m.Merged = m.Model
	return nil
}

func (m *Result) mergeOne(adapter *lora.Adapter, src *source.Checkpoint, cache *lora.Cache) error {
	if adapter.Unsupported != nil {
		return adapter.Unsupported
	}
	if adapter.Unties {
		untied, err := m.Untied()
		if err == nil && untied != m.Model {
			src.Warnf("%s changes the embedding or the head, so the merged model no longer ties them", adapter.Path)
		}
		if err := m.become(untied, err); err != nil {
			return err
		}
	}
	return m.become(adapter.Merge(m.Model, cache))
}
