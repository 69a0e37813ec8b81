package race;

import com.sun.management.HotSpotDiagnosticMXBean;
import java.io.PrintStream;
import java.lang.management.ManagementFactory;
import java.util.Scanner;
import javax.management.JMException;
import javax.management.ObjectName;

/** A node's process. It obeys a line of input at a time, and ends with its input, so it never outlives the client. */
final class Node {
    /** What the client can ask. The answer to each is the milliseconds that the JIT has worked so far. */
    enum Order { REPORT, SHRINK_HEAP, GROW_HEAP }

    private Node() {}

    static void serve(Peer peer, int number, PrintStream answers) throws JMException {
        Thread starting = new Thread(() -> peer.startNode(number));
        starting.setUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        starting.start();
        for (Scanner orders = new Scanner(System.in); orders.hasNextLine(); answers.println(compileMillis())) {
            switch (Order.valueOf(orders.nextLine())) {
                case SHRINK_HEAP -> {
                    resizeHeap(0, 0);
                    ObjectName commands = new ObjectName("com.sun.management:type=DiagnosticCommand");
                    ManagementFactory.getPlatformMBeanServer().invoke(commands, "systemTrimNativeHeap", null, null);
                }
                case GROW_HEAP -> resizeHeap(99, 100);
                case REPORT -> { }
            }
        }
    }

    static long compileMillis() {
        return ManagementFactory.getCompilationMXBean().getTotalCompilationTime();
    }

    /** A full collection sizes the heap so that the free part of it lies between these percentages. */
    private static void resizeHeap(int freeMin, int freeMax) {
        HotSpotDiagnosticMXBean vm = ManagementFactory.getPlatformMXBean(HotSpotDiagnosticMXBean.class);
        // The JVM refuses a minimum above the maximum, even for a moment.
        vm.setVMOption("MinHeapFreeRatio", "0");
        vm.setVMOption("MaxHeapFreeRatio", Integer.toString(freeMax));
        vm.setVMOption("MinHeapFreeRatio", Integer.toString(freeMin));
        System.gc();
    }
}
