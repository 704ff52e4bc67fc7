// Loads input rows with $readmemh, from +rows=FILE or stdin, and prints each with the converter's result.
//
//   iverilog -o cast.vvp cast_tb.v f32_to_e4m3fn.v
//   OP=encode/f32/e4m3fn/nearest-even/saturate
//   fpsim gen $OP | vvp cast.vvp | fpsim verify $OP
module cast_tb;
    parameter MAX_ROWS = 1 << 17;

    reg  [    31:0] words[0:MAX_ROWS-1];
    reg  [8*1024:1] path;
    reg  [    31:0] x;
    wire [     7:0] code;
    integer         row;

    f32_to_e4m3fn dut (x, code);

    initial begin
        $display("// supports: encode/f32/e4m3fn/nearest-even/saturate");
        if (!$value$plusargs("rows=%s", path)) path = "/dev/stdin";
        $readmemh(path, words);
        // Words past the end of the file stay unknown.
        for (row = 0; ^words[row] !== 1'bx; row = row + 1) begin
            x = words[row];
            #1 $display("%h %h", x, code);
        end
    end
endmodule
