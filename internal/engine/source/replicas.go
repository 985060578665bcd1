package source

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/tensor"
)

// ReplicaCheck returns a check that all copies of a weight agree, since only one of them is converted.
// Equal zip CRCs settle most pairs unread. The parts of a run share the rest.
func ReplicaCheck(ctx context.Context, values shard.Values, jobs int) func(run.Part) error {
	return func(part run.Part) error {
		var ours []shard.Replica
		var names []string
		unsettled := 0
		for _, name := range slices.Sorted(maps.Keys(values)) {
			for _, replica := range shard.Replicas(values[name]) {
				if replica.ChecksumsAgree() {
					continue
				}
				if unsettled++; unsettled%part.Count == part.Index {
					ours, names = append(ours, replica), append(names, name)
				}
			}
		}
		readers := cores.Count()
		if len(ours) > 0 && store.IsSlow(ours[0].Copy.File) {
			readers = max(readers, store.InFlight)
		}
		return workers.Each(ctx, cmp.Or(jobs, readers), len(ours), func(i int) error { return compareReplica(names[i], ours[i]) })
	}
}

// A Disagreement is the error of two copies that differ.
type Disagreement struct {
	replica    shard.Replica
	difference shard.Difference
}

func (d *Disagreement) Error() string {
	return fmt.Sprintf("replicas disagree: %v differs from %v in %d of its elements", d.replica.Copy, d.replica.Original, d.difference.Count)
}

func compareReplica(name string, r shard.Replica) error {
	difference, err := r.Compare()
	if err != nil || difference.Count == 0 {
		return err
	}
	advice := "they should be copies, so use a checkpoint whose ranks were saved together"
	// With one head to a rank, the slices of a norm that spans all heads look like copies of a per-head norm.
	if strings.HasSuffix(name, string(model.QueryNorm)) || strings.HasSuffix(name, string(model.KeyNorm)) {
		advice = "if the norm spans all heads, as in MiniMax-M2, give the model's Hugging Face config with --config; if not, " + advice
	}
	return fmt.Errorf("%w; %s", &Disagreement{r, difference}, advice)
}

// replicaProblems reports the copies whose zip CRCs show that they differ. It reads no weight.
func replicaProblems(values shard.Values) []string {
	var suspects []string
	for _, value := range values {
		for _, r := range shard.Replicas(value) {
			if fillsStorage(r.Original) && fillsStorage(r.Copy) && r.Copy.DType == r.Original.DType && !r.ChecksumsAgree() {
				suspects = append(suspects, fmt.Sprintf("%v and %v", r.Copy, r.Original))
			}
		}
	}
	if len(suspects) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("replicas disagree: %s have different CRCs (%d such pairs)", slices.Min(suspects), len(suspects))}
}

func fillsStorage(v tensor.View) bool {
	return v.Storage != nil && v.Storage.Size == v.Size() && v.Contiguous()
}
