package endtoend

import (
	"bytes"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func headPadding(t *testing.T, path string) []byte {
	t.Helper()
	c := must.Get(moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{}))
	defer c.Close()
	return must.Get(shard.Load(c.Model.Padding[model.Head], tensor.F32)).Data
}

func paddingLeftOut(s *moeckpt.Summary) (size int64) {
	for _, omitted := range s.Omitted {
		if omitted.Rule == "vocabulary padding" {
			size += omitted.Bytes
		}
	}
	return size
}

func TestTrainedPaddingRowsTravelBetweenTrainingLayouts(t *testing.T) {
	src := fixtures.Path(t, "trained/qwen3_moe-torch_dist-ep2")
	trained := headPadding(t, src)
	if len(bytes.Trim(trained, "\x00")) == 0 {
		t.Fatal("the fixture's padding was never trained")
	}
	o, resharded := to("", layouts.Grid{EP: 1}), filepath.Join(t.TempDir(), "out")
	o.WeightsOnly = true
	if summary := must.Get(moeckpt.Reshard(t.Context(), src, resharded, o)); !bytes.Equal(headPadding(t, resharded), trained) || paddingLeftOut(summary) > 0 {
		t.Errorf("reshard changed the rows, or says so: %+v", summary.Omitted)
	}

	o = to("megatron", layouts.Grid{TP: 2, PP: 2})
	o.Dialect.VocabMultiple, o.DType = 512, tensor.F32
	longer := headPadding(t, convert(t, resharded, o))
	if len(longer) < 2*len(trained) || !bytes.Equal(longer, bytes.Repeat(trained, len(longer)/len(trained)+1)[:len(longer)]) {
		t.Error("further rows do not repeat the trained ones")
	}

	o = to("megatron-dist", layouts.Grid{})
	o.Dialect.VocabMultiple = 11
	dst, summary, err := tryConvert(t, src, o)
	must.OK(t, err)
	// Float32 rows of the head are as large as bf16 rows of both the head and the embedding.
	if kept := headPadding(t, dst); !bytes.HasPrefix(trained, kept) || paddingLeftOut(summary) != int64(len(trained)-len(kept)) {
		t.Errorf("%d bytes of %d are kept, and %d left out", len(kept), len(trained), paddingLeftOut(summary))
	}
}
