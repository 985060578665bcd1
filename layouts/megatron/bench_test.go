package megatron_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// BenchmarkOpenDist opens 500,000 chunks, 0.5 GB of files, all the way to the model's parameters.
// The model has Kimi-K2's 384 experts in each of 55 layers, but tiny matrices.
func BenchmarkOpenDist(b *testing.B) {
	source := variant(b, "deepseek_v3", map[string]any{"num_hidden_layers": 56, "n_routed_experts": 384, "moe_intermediate_size": 8})
	out := convert(b, source, options{To: "megatron-dist"})
	chunks := saveAsRanks(filepath.Dir(indexOf(out)), 32, 8)
	b.ReportAllocs()
	for b.Loop() {
		must.Do(must.Get(moeckpt.Open(b.Context(), out, moeckpt.OpenOptions{})).Close())
	}
	b.ReportMetric(float64(chunks), "chunks")
}

// saveAsRanks cuts a torch_dist checkpoint as Megatron does: each rank saves its own gate rows, up
// rows and down columns of its own experts. The weights become zeros. It returns the chunks.
func saveAsRanks(path string, ep, etp int) (chunks int) {
	dir := layouts.OpenDir(path)
	defer dir.Close()
	metadata := must.Get(dcp.ReadMetadata(must.Get(dir.Open(dcp.MetadataName))))
	ranks := make([][]dcp.Part, ep*etp)
	for _, t := range metadata.Tensors {
		if !strings.Contains(t.Name, "experts.experts.") {
			ranks[0] = append(ranks[0], dcp.Part{Tensor: t.Info, Box: tensor.Whole(t.Shape)})
			continue
		}
		axis, cuts := 2, etp
		if strings.Contains(t.Name, "linear_fc1") {
			axis, cuts = 1, 2*etp
		}
		for expert, chunk := range t.Chunks {
			for cut := range cuts {
				rank, size := expert*ep/len(t.Chunks)*etp+cut%etp, t.Shape[axis]/cuts
				ranks[rank] = append(ranks[rank], dcp.Part{Tensor: t.Info, Box: chunk.Box.With(axis, cut*size, size)})
			}
		}
	}
	var objects []dcp.Value
	for _, object := range metadata.Objects {
		objects = append(objects, dcp.Value{Name: object.Name, Value: []any{nil}})
	}
	var writer dcp.Writer
	for rank, parts := range ranks {
		name := fmt.Sprintf("__%d_0.distcp", rank)
		image := must.Get(writer.File(name, parts, objects))
		must.Do(os.WriteFile(dir.Path(name), render(image, nil), 0o644))
		chunks, objects = chunks+len(parts), nil
	}
	must.Do(os.WriteFile(dir.Path(dcp.MetadataName), must.Get(writer.Metadata()), 0o644))
	return chunks
}
