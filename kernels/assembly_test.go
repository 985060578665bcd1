package kernels

import (
	"os"
	"regexp"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

// The generator's register allocator may reach for AVX-512, which a newer processor would not show.
func TestAssemblyKeepsToSixteenRegisters(t *testing.T) {
	for _, path := range []string{"avx2_amd64.s", "cpu/avx2_amd64.s", "../internal/vector/avx2_amd64.s"} {
		text, err := os.ReadFile(path)
		must.OK(t, err)
		if line := regexp.MustCompile(`.*\b([XY](1[6-9]|[23]\d)|Z\d+)\b.*`).Find(text); line != nil {
			t.Errorf("%s: %s", path, line)
		}
	}
}
