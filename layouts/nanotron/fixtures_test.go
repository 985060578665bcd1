package nanotron_test

import (
	"fmt"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// fixture is a checkpoint that nanotron wrote, described from its name.
type fixture struct {
	name, twin string
	grid       layouts.Grid
	dialect    layouts.Dialect
}

func eachSoundFixture(t *testing.T, test func(*testing.T, fixture)) {
	for _, name := range fixtures.Glob(t, "nanotron/*-tp*") {
		if strings.HasSuffix(name, "-lossy") || strings.HasSuffix(name, "-aborted") {
			continue
		}
		f := fixture{name: name, twin: llamoeTwin}
		must.Get(fmt.Sscanf(name[strings.Index(name, "-tp"):], "-tp%d-pp%d-ep%d", &f.grid.TP, &f.grid.PP, &f.grid.EP))
		switch {
		case strings.Contains(name, "-tied"):
			f.twin, f.dialect.RopeInterleaved = tiedTwin, new(true)
		case strings.Contains(name, "qwen"):
			f.twin = qwenTwin
		case !strings.HasSuffix(name, "-v14"):
			f.dialect.NanotronVersion = "1.2"
		}
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			test(t, f)
		})
	}
}

func TestFixturesConvertToTheirTwins(t *testing.T) {
	eachSoundFixture(t, func(t *testing.T, f fixture) {
		src, twin := fixtures.Path(t, f.name), fixtures.Path(t, f.twin)
		options := moeckpt.ConvertOptions{To: "hf"}
		if f.twin == qwenTwin && f.grid.TP > 1 {
			options.Config = twin // 203 tokens were padded to 204
		}
		source, want := open(t, src, options.Config), open(t, twin, "").Model
		if diff := cmp.Diff(f.grid, source.Grid); diff != "" {
			t.Errorf("grid: %s", diff)
		}
		want.Spec.VocabPadded = f.grid.TP > 1 && options.Config == ""
		if diff := cmp.Diff(want.Spec, source.Model.Spec); diff != "" {
			t.Errorf("spec: %s", diff)
		}
		got := open(t, must.Get(convert(t, src, options)), "").Model
		if len(got.Values) != len(want.Values) {
			t.Fatalf("%d parameters, want %d", len(got.Values), len(want.Values))
		}
		for name, value := range want.Values {
			dtype := value.DType()
			if f.twin != llamoeTwin && strings.HasSuffix(name, "router") {
				dtype = tensor.F32
			}
			a, b := must.Get(shard.Load(got.Values[name], dtype)), must.Get(shard.Load(value, dtype))
			if got.Values[name].DType() != dtype || string(a.Data) != string(b.Data) {
				t.Errorf("%s differs", name)
			}
		}
		if id, _ := got.Config.Get("eos_token_id"); id != 2 {
			t.Errorf("eos_token_id is %v, want 2", id)
		}
	})
}

func TestTwinsConvertToTheFixtures(t *testing.T) {
	numpy2 := regexp.MustCompile(`np\.int64\((\d+)\)`)
	eachSoundFixture(t, func(t *testing.T, f fixture) {
		dst := must.Get(convert(t, fixtures.Path(t, f.twin), moeckpt.ConvertOptions{Grid: f.grid, Dialect: f.dialect}))
		want := weightFiles(t, fixtures.Path(t, f.name))
		for _, file := range want {
			if shape, ok := file.Metadata["unsharded_shape"]; ok {
				file.Metadata["unsharded_shape"] = numpy2.ReplaceAllString(shape, "$1")
			}
		}
		if diff := cmp.Diff(want, weightFiles(t, dst), cmp.Transformer("text", func(b []byte) string { return string(b) })); diff != "" {
			t.Error(diff)
		}
		if differences := open(t, dst, "").Model.Spec.Differences(open(t, fixtures.Path(t, f.twin), "").Model.Spec); len(differences) > 0 {
			t.Error(differences)
		}
	})
}

func TestFixturesComputeWhatIsExpected(t *testing.T) {
	eachSoundFixture(t, func(t *testing.T, f fixture) { wantExpected(t, fixtures.Path(t, f.name), f.twin) })
}

func TestLostExpertsAreRefused(t *testing.T) {
	for _, name := range append(fixtures.Glob(t, "nanotron/*-lossy"), fixtures.Glob(t, "nanotron/*-aborted")...) {
		_, err := moeckpt.Open(t.Context(), fixtures.Path(t, name), moeckpt.OpenOptions{})
		must.Fail(t, err, "experts were lost at save time: the files hold 1 of 4")
	}
}
